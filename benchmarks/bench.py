"""Nova and Placement in one process, with a large copied fleet, our scheduler and a stock one."""

from tests.functional import extras, fleet, middleware  # isort: skip (it monkey-patches, so it goes first)

import json
import logging
import os
import random
import sys
import types
import unittest
import uuid

import nova.conf
import oslo_messaging
from nova import objects
from nova.pci import request as pci_request
from nova.scheduler import manager

from nvlink_sched.model import holds, specs
from tests import machines

CONF = nova.conf.CONF
SHAPES = ("empty", "70% full", "fragmented")
AWKWARD = "awkward"
"""70% full, with a shared disk, the first release's ``device_spec``, and one host in ten held."""
RACK = 18
"""Hosts in a clique."""


def taken_gpus(shape, rack, rng):
    """Which GPUs of a copied host are in use. One rack in ten is empty, and so is the original."""
    taken = set()
    if rack % 10 == 1:
        return taken
    if shape == "fragmented":
        return {0, 1, 4, 5}
    if shape in ("70% full", AWKWARD):
        target = rng.choice((3, 4, 5, 6, 7, 7, 8, 8, 8))
        while len(taken) < target:
            count = rng.choice([n for n in (1, 2, 4, 8) if n <= target - len(taken)])
            groups = machines.free_groups(machines.HGX, set(range(8)) - taken, count)
            taken |= rng.choice(groups) if groups else set()
    return taken


class Bench(extras.Extras, middleware.MiddlewareCase):
    """A subclass has ``compare(hosts)``, which is called for each size of the fleet."""

    kind = machines.HGX

    def __init__(self, shape, options, rows):
        super().__init__("run_fleet")
        self.shape, self.options, self.rows = shape, options, rows

    def run_fleet(self):
        if self.shape == AWKWARD:
            self.render_no_numa_traits()
        template = self.add_host(self.kind)
        if self.shape == AWKWARD:
            self.share_a_disk([template], 10**6)
        self.fleet = fleet.Fleet(self, template)
        self.ours = self.scheduler.manager
        self.flags(
            enabled_filters=CONF.filter_scheduler.enabled_filters[1:],
            weight_classes=["nova.scheduler.weights.all_weighers"],
            group="filter_scheduler",
        )
        self.stock = manager.SchedulerManager()
        # oslo.db reconnects after a fork, which would lose the in-memory databases.
        pid = os.getpid()
        self.stub_out("oslo_db.sqlalchemy.engines.os", types.SimpleNamespace(getpid=lambda: pid))
        logging.getLogger().setLevel(logging.WARNING)
        for scheduler in (self.ours, self.stock):
            # Fills the caches that a running service has, such as compiled SQL.
            for gpus in (0, 1):
                spec = self.spec(scheduler, gpus)
                self.select(scheduler, spec)
                self.placement.delete(f"/allocations/{spec.instance_uuid}")

        rng = random.Random(1)
        for hosts in self.options.hosts:
            while left := hosts - 1 - self.fleet.size:
                rack, place = divmod(self.fleet.size, RACK)
                taken = [taken_gpus(self.shape, rack, rng) for _ in range(min(left, RACK - place))]
                self.fleet.add(taken, clique=f"rack{rack}")
            for root in sorted(self.fleet.names)[::10] if self.shape == AWKWARD else ():
                self.hold_host(root, holds.closed_key("others"), holds.Kind.RESERVATION)
            # Or stock Nova alone would ask the database for each host's servers.
            self.stock.host_manager._instance_info = self.ours.host_manager._instance_info
            self.compare(hosts)

    def spec(self, scheduler, gpus, extra=(), ram=512):
        extra = dict(extra, **({} if scheduler is self.ours else {specs.INTERLOCK: None}))
        flavor_id = self.flavor(gpus and f"{self.kind.name}:{gpus}", extra, ram=ram)
        flavor = objects.Flavor.get_by_flavor_id(self.ctxt, flavor_id)
        requests = pci_request.get_pci_requests_from_flavor(flavor)
        return objects.RequestSpec.from_components(
            self.ctxt, str(uuid.uuid4()), {}, flavor, None, requests, {}, None, None,
            project_id="project", user_id="user",
        )  # fmt: skip

    def place(self, scheduler, spec, servers):
        """Each server's selection; None if the request is refused."""
        try:
            found = scheduler.select_destinations(
                self.ctxt,
                spec_obj=spec,
                instance_uuids=servers,
                return_objects=True,
                return_alternates=True,
            )
        except oslo_messaging.ExpectedException:
            return None
        return [chosen for chosen, *_alternates in found]

    def select(self, scheduler, spec, count=1):
        """Schedule a request, and say whether it was refused, split or valid."""
        servers = [spec.instance_uuid, *(str(uuid.uuid4()) for _ in range(count - 1))]
        chosen = self.place(scheduler, spec, servers)
        if chosen is None:
            return "refused"
        for each in chosen:
            held = json.loads(each.allocation_request)["allocations"]
            gpus = [self.fleet.index[uuid] for uuid in held if uuid in self.fleet.index]
            if gpus and not machines.is_group(self.kind, gpus):
                return "split"
        return "valid"


def run(benches, rows, stream):
    """Returns the exit status. The rows are written to the stream, if there is one."""
    result = unittest.TestResult()
    for each in benches:
        each.run(result)
    for _, problem in result.errors + result.failures:
        print(problem[-4000:], file=sys.stderr)
    if stream:
        with stream:
            stream.write("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    return not result.wasSuccessful()
