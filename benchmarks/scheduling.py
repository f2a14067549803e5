"""Time select_destinations on real Nova and Placement: python -m benchmarks.scheduling"""

from tests.functional import base, fleet  # isort: skip (it monkey-patches, so it goes first)

import argparse
import functools
import json
import logging
import os
import random
import statistics
import sys
import types
import unittest
import uuid

import nova.conf
import oslo_messaging
from nova import objects
from nova.pci import request as pci_request
from nova.scheduler import manager

from benchmarks import timing
from nvlink_sched.model import specs
from tests import machines

CONF = nova.conf.CONF
FLEETS = ("empty", "70% full", "fragmented", "16-GPU mesh")
VARIANTS = ("ours", "stock", "tuned")


def taken_gpus(shape, rng):
    """Which GPUs of a copied host are in use. The host that is copied stays empty."""
    if shape == "fragmented":
        return {0, 1, 4, 5}
    taken = set()
    if shape == "70% full":
        target = rng.choice((0, 3, 4, 5, 6, 7, 7, 8, 8, 8))
        while len(taken) < target:
            count = rng.choice([n for n in (1, 2, 4, 8) if n <= target - len(taken)])
            groups = machines.free_groups(machines.HGX, set(range(8)) - taken, count)
            taken |= rng.choice(groups) if groups else set()
    return taken


class Bench(base.TestCase):
    def __init__(self, shape, options, rows):
        super().__init__("run_fleet")
        self.shape, self.options, self.rows = shape, options, rows

    def run_fleet(self):
        self.kind = machines.MESH16 if self.shape == "16-GPU mesh" else machines.HGX
        self.fleet = fleet.Fleet(self, self.add_host(self.kind))
        ours = self.scheduler.manager
        self.flags(
            enabled_filters=CONF.filter_scheduler.enabled_filters[1:],
            weight_classes=["nova.scheduler.weights.all_weighers"],
            group="filter_scheduler",
        )
        stock = manager.SchedulerManager()
        self.managers = {"ours": ours, "stock": stock, "tuned": stock}
        self.timed_out = set()
        # oslo.db reconnects after a fork, which would lose the in-memory databases.
        pid = os.getpid()
        self.stub_out("oslo_db.sqlalchemy.engines.os", types.SimpleNamespace(getpid=lambda: pid))
        logging.getLogger().setLevel(logging.WARNING)
        for variant in ("ours", "stock"):
            # Fills the caches that a running service has, such as compiled SQL.
            for count in (0, 1):
                spec = self.spec(variant, count)
                self.select(variant, spec)
                self.placement.delete(f"/allocations/{spec.instance_uuid}")

        rng = random.Random(1)
        for hosts in self.options.hosts:
            self.fleet.add([taken_gpus(self.shape, rng) for _ in range(self.fleet.size + 1, hosts)])
            # Or stock Nova alone would ask the database for each host's servers.
            stock.host_manager._instance_info = ours.host_manager._instance_info
            cases = [("stock", 0), ("ours", 0)]
            if self.kind is machines.MESH16:
                cases += [("ours", 8)]
            else:
                cases += [(v, n) for n in self.options.gpus for v in self.options.variants]
            self.compare(hosts, cases)

    def spec(self, variant, count):
        extra = {} if variant == "ours" else {specs.INTERLOCK: None}
        flavor_id = self.flavor(count and f"{self.kind.name}:{count}", extra)
        flavor = objects.Flavor.get_by_flavor_id(self.ctxt, flavor_id)
        requests = pci_request.get_pci_requests_from_flavor(flavor)
        return objects.RequestSpec.from_components(
            self.ctxt, str(uuid.uuid4()), {}, flavor, None, requests, {}, None, None,
            project_id="project", user_id="user",
        )  # fmt: skip

    def select(self, variant, spec):
        if variant == "tuned":
            tune = self.placement_fixture.conf_fixture.config
            tune(allocation_candidates_generation_strategy="breadth-first", group="placement")
            tune(max_allocation_candidates=1000, group="placement")
            tune(optimize_for_wide_provider_trees=True, group="workarounds")
        try:
            ((chosen, *_),) = self.managers[variant].select_destinations(
                self.ctxt,
                spec_obj=spec,
                instance_uuids=[spec.instance_uuid],
                return_objects=True,
                return_alternates=True,
            )
        except oslo_messaging.ExpectedException:
            return "refused"
        held = json.loads(chosen.allocation_request)["allocations"]
        gpus = [self.fleet.index[uuid] for uuid in held if uuid in self.fleet.index]
        return "valid" if not gpus or machines.is_group(self.kind, gpus) else "split"

    def compare(self, hosts, cases):
        runs = {case: [] for case in cases}
        skipped = set(self.timed_out)
        # Round-robin, so that a noisy minute does not fall on one case.
        for _ in range(self.options.repeat):
            for case in (case for case in cases if case not in self.timed_out):
                call = functools.partial(self.select, case[0], self.spec(*case))
                if run := timing.measure(call, self.options.limit):
                    runs[case].append(run)
                else:
                    self.timed_out.add(case)

        self.assertEqual({"valid"}, {run["result"] for run in runs["stock", 0]}, "no floor")
        floor = statistics.median(run["cpu_s"] for run in runs["stock", 0])
        for (variant, count), done in runs.items():
            row = {"fleet": self.shape, "hosts": hosts, "gpus": count, "variant": variant}
            line = f"{self.shape:12}{hosts:5} hosts  x{count}  {variant:6}"
            if (variant, count) in self.timed_out:
                row["result"] = "timed out" + " on fewer hosts" * ((variant, count) in skipped)
            else:
                times = [run["cpu_s"] for run in done]
                row.update(
                    median_s=round(statistics.median(times), 4),
                    spread_s=round(max(times) - min(times), 4),
                    floors=round(statistics.median(times) / floor, 3),
                    peak_mib=round(max(run["peak_mib"] for run in done)),
                    result=" or ".join(sorted({run["result"] for run in done})),
                )
                line += "{median_s:8.3f} s, spread {spread_s:6.3f}".format(**row)
                line += "{floors:8.2f} x floor{peak_mib:6} MiB".format(**row)
            self.rows.append(row)
            print(line, "", row["result"], file=sys.__stdout__, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--gpus", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--fleets", nargs="+", choices=FLEETS, default=FLEETS)
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--limit", type=float, default=30, help="CPU seconds for one run")
    parser.add_argument("--json", type=argparse.FileType("w"), help="also write the rows here")
    options = parser.parse_args()
    options.hosts = sorted(set(options.hosts))

    rows, result = [], unittest.TestResult()
    for shape in options.fleets:
        Bench(shape, options, rows).run(result)
    for _, problem in result.errors + result.failures:
        print(problem[-4000:], file=sys.stderr)
    if options.json:
        with options.json as stream:
            stream.write("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    return not result.wasSuccessful()


if __name__ == "__main__":
    sys.exit(main())
