"""Time each kind of request beside stock Nova without GPUs: python -m benchmarks.kinds"""

from __future__ import annotations

from benchmarks import bench  # isort: skip (it monkey-patches, so it goes first)

import argparse
import functools
import re
import statistics
import sys
import threading
import time
import uuid
from typing import Callable, NamedTuple
from unittest import mock

from nova import objects
from nova.scheduler.client import report
from nova.scheduler.filters import io_ops_filter, num_instances_filter

from benchmarks import timing
from nvlink_sched.model import specs
from nvlink_sched.scheduler.placement import candidate_cache

STREAM = 5
AT_ONCE = 20
ONE_CLIQUE = {specs.CLIQUE: "same"}
FLOORS = {1: "floor", 18: "floor of 18", 64: "floor of 64"}


class Case(NamedTuple):
    call: Callable
    expected: str = "valid"
    floor: str | None = "floor"
    prepare: Callable | None = None
    requests: int = 1
    """The time is divided by this."""


def agreed(results):
    return " or ".join(sorted(set(results)))


def at_once(call):
    """Placement is in this process, so a pause stands for the wait in which the others arrive."""
    results, get = [], report.SchedulerReportClient.get

    def get_after_pause(*args, **kwargs):
        time.sleep(0.5)
        return get(*args, **kwargs)

    threads = [threading.Thread(target=lambda: results.append(call())) for _ in range(AT_ONCE)]
    with mock.patch.object(report.SchedulerReportClient, "get", get_after_pause):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    return agreed(results) if len(results) == AT_ONCE else "crashed"


class Bench(bench.Bench):
    def request(self, gpus, count=1, scheduler=None, **flavor):
        """A call that schedules a new request each time."""
        scheduler = scheduler or self.ours
        spec = self.spec(scheduler, gpus, **flavor)

        def call():
            spec.instance_uuid = str(uuid.uuid4())
            return self.select(scheduler, spec.obj_clone(), count)

        return call

    def stream(self, gpus):
        one = self.request(gpus)
        return Case(lambda: agreed(one() for _ in range(STREAM)), prepare=one, requests=STREAM)

    def member_of_group(self, scheduler, gpus, floor):
        """The 18th server of a group with anti-affinity."""
        members = [str(uuid.uuid4()) for _ in range(17)]
        group = objects.InstanceGroup(
            uuid=str(uuid.uuid4()),
            policy="anti-affinity",
            rules={},
            members=members,
            hosts=[],
            policies=["anti-affinity"],
        )
        earlier, last = self.spec(self.ours, 4), self.spec(scheduler, gpus)
        earlier.instance_group = last.instance_group = group

        def place_the_others():
            for server, chosen in zip(members, self.place(self.ours, earlier, members)):
                group.hosts.append(chosen.service_host)
                reported = {"instances": {server: objects.Instance(uuid=server)}, "updated": True}
                self.ours.host_manager._instance_info[chosen.service_host] = reported

        return Case(lambda: self.select(scheduler, last), floor=floor, prepare=place_the_others)

    def best_down(self):
        one = self.request(4)

        def fail_the_best():
            one()
            worker = candidate_cache.of_worker(self.ours.host_manager)
            (answer,) = worker._kept.values()
            worker.bring_up_to_date(answer)
            demand = next(iter(answer.hosts.values())).demand
            for hint in answer.estimates(demand)[:32]:
                name = self.fleet.names.get(hint.root, self.fleet.template)
                service = objects.Service.get_by_compute_host(self.ctxt, name)
                service.forced_down = True
                service.save()

        return Case(one, prepare=fail_the_best)

    def allow_one_server_a_host(self):
        self.flags(max_instances_per_host=1, group="filter_scheduler")
        self.ours.host_manager.enabled_filters.append(num_instances_filter.NumInstancesFilter())

    def bar_every_host(self):
        self.flags(max_io_ops_per_host=0, group="filter_scheduler")
        self.ours.host_manager.enabled_filters.append(io_ops_filter.IoOpsFilter())

    def barred_after_a_launch(self):
        one = self.request(4)

        def launch_and_bar():
            one()
            self.bar_every_host()

        return Case(one, "refused", prepare=launch_and_bar)

    def ask_availability(self):
        flavors = self.member.api_get("/nvlink/availability").body["flavors"]
        return "valid" if any(flavor["fits"] for flavor in flavors) else "refused"

    def cases(self):
        found = {
            name: Case(self.request(0, count, self.stock), floor=None)
            for count, name in FLOORS.items()
        }
        found["floor of a member"] = self.member_of_group(self.stock, 0, None)
        found.update((f"steady x{gpus}", self.stream(gpus)) for gpus in (1, 2, 4, 8))
        found.update((f"first x{gpus}", Case(self.request(gpus))) for gpus in (1, 8))
        found["group member x4"] = self.member_of_group(self.ours, 4, "floor of a member")
        for count in (18, 64):
            found[f"{count} of x4"] = Case(self.request(4, count), floor=FLOORS[count])
        found["clique job, 18 of x8"] = Case(
            self.request(8, 18, extra=ONE_CLIQUE), floor=FLOORS[18]
        )
        found["clique job, barred by a filter"] = Case(
            self.request(2, bench.RACK + 1, extra=ONE_CLIQUE),
            "refused",
            FLOORS[18],
            self.allow_one_server_a_host,
        )
        found["32 best hosts down"] = self.best_down()
        no_group = self.request(3)
        found["refusal, no group"] = Case(no_group, "refused")
        found["refusal, no memory"] = Case(self.request(4, ram=10**9), "refused")
        found["refusal by a filter"] = Case(self.request(4), "refused", prepare=self.bar_every_host)
        found["refusal by a filter, warm"] = self.barred_after_a_launch()
        found[f"refusal, {AT_ONCE} at once"] = Case(lambda: at_once(no_group), "refused")
        found["availability"] = Case(self.ask_availability)
        found["availability again"] = Case(self.ask_availability, prepare=self.ask_availability)
        create = functools.partial(self.post, self.flavor(3))
        found["409"] = Case(lambda: str(create().status_code), "409")
        found[f"409, {AT_ONCE} at once"] = Case(lambda: at_once(found["409"].call), "409")
        return found

    def compare(self, hosts):
        cases = self.cases()
        named = [n for n, case in cases.items() if case.floor and re.search(self.options.only, n)]
        runs = {name: [] for name in [*(cases[name].floor for name in named), *named]}
        # Round-robin, so that a noisy minute does not fall on one case.
        for _ in range(self.options.repeat):
            for name, done in runs.items():
                if not done or done[0]["cpu_s"] < self.options.once_over:
                    done.append(timing.measure(cases[name].call, 3600, cases[name].prepare))

        times = {n: [run["cpu_s"] / cases[n].requests for run in done] for n, done in runs.items()}
        for name, done in runs.items():
            median = statistics.median(times[name])
            row = {
                **{"fleet": self.shape, "hosts": hosts, "request": name, "runs": len(done)},
                "median_s": round(median, 4),
                "spread_s": round(max(times[name]) - min(times[name]), 4),
                "floors": round(median / statistics.median(times[cases[name].floor or name]), 3),
                "peak_mib": round(max(run["peak_mib"] for run in done)),
                "result": agreed(run["result"] for run in done),
            }
            self.rows.append(row)
            line = (
                "{fleet:11}{hosts:6} hosts  {request:31}{median_s:8.3f} s, spread {spread_s:6.3f}"
            )
            line += "{floors:7.3f} x floor{peak_mib:5} MiB  {result}"
            surprise = " (NOT AS EXPECTED)" * (row["result"] != cases[name].expected)
            print(line.format(**row) + surprise, file=sys.__stdout__, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[1000])
    shapes = (*bench.SHAPES, bench.AWKWARD)
    parser.add_argument("--fleets", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--only", default="", metavar="REGEX", help="of the requests' names")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument(
        "--once-over", type=float, default=10, metavar="S", help="do not repeat a longer run"
    )
    parser.add_argument("--json", type=argparse.FileType("w"), help="also write the rows here")
    options = parser.parse_args()
    options.hosts = sorted(set(options.hosts))
    rows = []
    return bench.run((Bench(shape, options, rows) for shape in options.fleets), rows, options.json)


if __name__ == "__main__":
    sys.exit(main())
