"""A seeded search for requests that land, and cost more on a large fleet than on a small one.

Each case draws a configuration and some requests. The requests are counted on a fleet that is just
large enough to be remembered, and again once it has four times the hosts.
"""

import os
import random

import ddt
import fixtures

from nvlink_sched.model import holds, slices, specs
from nvlink_sched.nova_common import reads
from nvlink_sched.scheduler.placement import candidate_cache
from tests import machines
from tests import slices as sliced_kinds
from tests.functional import base, fleet, guests, sliced, test_cost, test_slices

FEW, SMALL, LARGE = 8, 24, 96
SLACK = {"fleet reads": 0, "host reads": 8, "loaded": 8, "calls": 10, "cell calls": 3}
"""How much more a request may cost on the large fleet, whose best hosts are other hosts."""
KINDS = {
    "sets": machines.HGX,
    "meshes": machines.DGX1,
    "rails": guests.RAILS,
    "slices": sliced_kinds.sliced(test_slices.QUAD, [0], slices.MDEV),
}
FEATURES = ("old device_spec", "holds", "pinned CPUs", "shared disk", "cells", "aggregates")
SEEDS = range(int(os.environ.get("NVLINK_CLIFF_SEEDS", len(FEATURES))))


@ddt.ddt
class Cliffs(test_cost.Selecting, sliced.SlicedHosts, guests.GuestCase):
    NUMBER_OF_CELLS = 2

    def _get_connection(self, *args, **kwargs):
        """A sliced host brings its own devices."""
        owner = base.TestCase if self.kind.sliced else guests.GuestCase
        return owner._get_connection(self, *args, **kwargs)

    @ddt.data(*SEEDS)
    def test_a_request_that_lands_costs_no_more_on_a_large_fleet(self, seed):
        self.rng = random.Random(seed)
        # The first seeds take each kind and each feature in turn, so that a short run has them all.
        self.kind_name = list(KINDS)[seed % len(KINDS)]
        self.features = {FEATURES[seed % len(FEATURES)], *self.rng.sample(FEATURES, 2)}
        self.flags(memory_seconds=3600, group="nvlink")
        self.useFixture(fixtures.MockPatchObject(reads, "FEW_HOSTS", FEW))
        self.build_the_first_hosts()
        self.start_counting()

        requests, costs = self.draw_requests(), []
        for size in (SMALL, LARGE):
            self.grow_to(size)
            costs.append([self.cost_of(*each) for each in requests])
        for request, small, large in zip(requests, *costs):
            case = f"{self.kind_name}, {sorted(self.features)}, {request}: {small} and {large}"
            self.assertEqual(0, large["fleet reads"], case)
            for measure, slack in SLACK.items():
                self.assertLessEqual(large[measure], small[measure] + slack, case)

    def build_the_first_hosts(self):
        self.kind = KINDS[self.kind_name]
        if "old device_spec" in self.features:
            self.render_no_numa_traits()
        is_sliced = self.kind_name == "slices"
        template = self.add_sliced_host(self.kind) if is_sliced else self.add_host(self.kind)
        hosts = [template]
        if "cells" in self.features and not is_sliced:
            # The best host of all, and alone in its cell: it has no alternates.
            hosts.append(self.add_host(self.kind, cell_name="cell2"))
            self.occupy(hosts[-1], 0)
        if "shared disk" in self.features:
            self.share_a_disk(hosts, 10_000)
            for root in map(self.compute_rp_uuids.get, hosts[: self.rng.randint(0, 2)]):
                own = self._get_provider_inventory(root)
                self.amend(root, "inventories", {k: v for k, v in own.items() if k != "DISK_GB"})
        self.zone = None
        if "aggregates" in self.features:
            self.zone = "east"
            self.add_aggregate("east", hosts, zone="east")
        self.fleet = fleet.Fleet(self, template)

    def grow_to(self, size):
        """Half the hosts are empty, so that the largest server has room."""
        whole = [gpu.index for gpu in self.kind.unsliced.gpus]
        while self.fleet.size < size:
            taken = self.rng.sample(whole, self.rng.choice((0, self.rng.randrange(len(whole)))))
            self.fleet.add([set(taken)])
        if "holds" in self.features:
            for root in self.rng.sample(sorted(self.fleet.names), size // 8):
                self.hold_host(root, holds.closed_key("others"), holds.Kind.RESERVATION)
        self.useFixture(fixtures.MockPatchObject(candidate_cache, "_by_worker", {}))

    def draw_requests(self):
        """Each is an alias spec, more extra specs, and whether it has a hold of its own."""
        model = self.kind.gpus[-1].model
        whole = {gpu.index for gpu in self.kind.unsliced.gpus}
        sizes = [n for n in (1, 2, 4, 8) if machines.free_groups(self.kind, whole, n)]
        extra = dict(base.PINNED) if "pinned CPUs" in self.features else {}
        if extra:
            extra["hw:pci_numa_affinity_policy"] = "preferred"
        found = []
        for size in (sizes[-1], self.rng.choice(sizes)):
            nics = f",{self.kind.nics[0].model}:{size}" if self.kind.nics else ""
            found.append((f"{model}:{size}{nics}", extra, False))
        if self.kind.sliced:
            found.append(
                (0, {specs.MEDIATED + self.kind.sliced[0].each.placement_class: "1"}, False)
            )
        if "holds" in self.features:
            found.append((*found[0][:2], True))
        return found

    def cost_of(self, alias, extra, has_a_hold):
        """The cost of a worker's second request of one kind."""
        spec = self.spec(alias, extra)
        spec.availability_zone = self.zone
        self.assertIsInstance(self.select(spec), list, (self.kind_name, self.features, alias))
        if has_a_hold:
            (name,) = self.fleet.add([set()])
            (root,) = (root for root, each in self.fleet.names.items() if each == name)
            self.hold_host(root, holds.key_for_hint("project", name), holds.Kind.STARTING)
            spec.scheduler_hints = {specs.HOLD_HINT: [name]}
        self.cost.clear()
        ((chosen, *_),) = self.select(spec)
        if has_a_hold:
            self.assertEqual(name, chosen.service_host)
        return self.cost.copy()
