"""`capacity`, `explain`, availability, the 409 and the real scheduler give one answer."""

import json
import random

import ddt
import nova.conf
from nova import exception, objects, version
from nova.tests.functional.api import client
from nova.virt import hardware

from nvlink_sched.api.capacity import gpu_request
from nvlink_sched.model import flavors, refusals, specs, traits
from nvlink_sched.reports import capacity, explain
from tests import machines
from tests.functional import base, extras, guests, reads
from tests.functional.middleware import MiddlewareCase

CONF = nova.conf.CONF

KINDS = (machines.HGX, guests.RAILS, machines.DGX1, machines.TRAY, machines.BRIDGED)
FAST = "CUSTOM_FAST"


class ParityCase(MiddlewareCase, guests.GuestCase):
    def assertOneAnswer(self, *flavor, **sizes):
        """Launch what is promised and one more. Returns the count and the refusal's sentence."""
        promised = self.predicted(*flavor, **sizes)[0]
        launched = self.boot_many(promised, *flavor, **sizes) if promised else []
        for server in launched:
            self.assertEqual("ACTIVE", server["status"], (flavor, server.get("fault")))
            attached = self.gpus(server)
            self.assertTrue(machines.is_group(self.kinds[self.host(server)], attached), attached)

        left, sentence = self.predicted(*flavor, **sizes)
        self.assertEqual(0, left, flavor)
        # The middleware refuses only what is certain, and leaves the rest to the scheduler.
        try:
            self.delete(self.boot(*flavor, **sizes))
            self.was_refused_early = False
        except client.OpenStackApiException as error:
            self.assertEqual(sentence, error.response.json()["conflictingRequest"]["message"])
            self.was_refused_early = True
        self.flags(refuse_early=False, group="nvlink")
        refused = self.boot(*flavor, **sizes)
        self.flags(refuse_early=True, group="nvlink")
        self.assertRefused(refused, sentence)
        self.delete(refused, *launched)
        return promised, sentence

    def predicted(self, *flavor, **sizes):
        """How many fit and why no more, on which the middleware and the tool must agree."""
        told = self.available(*flavor, **sizes)
        fleet = reads.tools_view(self, told["id"])
        (wanted,), (row,) = fleet.flavors, capacity.by_flavor(fleet)
        self.assertEqual(told["servers"], row.launchable, flavor)
        count = row.launchable
        if row.in_one_clique is not None:
            count = row.in_one_clique
            self.assertEqual(told["servers_in_one_clique"], count, flavor)
        self.assertEqual(told["fits"], explain.flavor(fleet, wanted).fits, flavor)
        self.assertEqual(bool(count), explain.flavor(fleet, wanted, max(count, 1)).fits, flavor)
        one_more = explain.flavor(fleet, wanted, count + 1)
        self.assertFalse(one_more.fits, flavor)
        if not count:
            self.assertIn(f"A tenant is told: {told['reason']}", one_more.summary)
            refusals.Code(told["reason_code"])
        return count, told["reason"]

    def cordon(self, host, index):
        self.add_traits(host, traits.cordon_trait(self.kinds[host].gpus[index].address))


@ddt.ddt
class RandomFleets(extras.Extras, ParityCase):
    @ddt.data(1, 2, 3)
    def test_every_view_agrees_with_the_scheduler(self, seed):
        if seed == 2:
            self.count_as_large()
            self.flags(read_interval=0, group="nvlink")
        rng = random.Random(seed)
        kinds = rng.sample(KINDS, 2)
        for number, kind in enumerate([*kinds, kinds[0]]):
            old = {"libvirt_version": 8_006_000} if rng.random() < 0.3 else {}
            # All in one clique, because a count of one clique would not use up the others.
            host = self.add_host(kind, clique=rng.choice(["rack", None]), **old)
            indices = rng.sample(range(len(kind.gpus)), rng.randint(1, len(kind.gpus) // 2))
            self.cordon(host, indices.pop())
            if indices:
                self.occupy(host, *indices)
            self.set_down(host, number == 2 and rng.random() < 0.5)

        counts = set()
        for _ in range(6):
            kind, gpus = rng.choice(kinds), rng.choice([1, 2, 2, 2, 3, 4])
            alias = f"{kind.gpus[0].model}:{gpus}"
            if kind.nics and rng.random() < 0.7:
                alias += f",nic:{gpus}"
            extra = rng.choice(
                [{}, {}, {specs.CLIQUE: "same"}, {"hw:maxphysaddr_mode": "passthrough"}]
            )
            # A host has 12 CPUs, which it overcommits, and RAM for two of the larger size.
            ram = self._get_provider_inventory(self.compute_rp_uuids["host0"])["MEMORY_MB"]["total"]
            sizes = {"vcpus": rng.choice([1, 1, 12, 13]), "ram": rng.choice([512, ram * 2 // 5])}
            counts.add(self.assertOneAnswer(alias, extra, **sizes)[0])
        self.assertGreater(len(counts), 1)


class Cases(ParityCase):
    def test_traits_that_a_spec_implies(self):
        self.add_host(machines.BOARD, libvirt_version=8_006_000)
        self.drop_traits("host0", "COMPUTE_ADDRESS_SPACE", "COMPUTE_SECURITY")
        for extra in (
            {"hw:maxphysaddr_mode": "passthrough"},
            {"hw:tpm_version": "2.0"},
            {"os:secure_boot": "required"},
        ):
            self.assertEqual(0, self.assertOneAnswer("a100:2", extra)[0])
            self.assertTrue(self.was_refused_early)
        self.assertEqual(2, self.assertOneAnswer("a100:2")[0])

    def test_an_alias_with_a_trait_of_some_gpus(self):
        def mark(index, spec):
            spec["traits"] += f",{FAST}" * (index in (0, 1, 2))

        fast = {"resource_class": "CUSTOM_GPU_A100", "traits": f"{traits.MANAGED},{FAST}"}
        self.flags(alias=[*CONF.pci.alias, json.dumps({"name": "fast", **fast})], group="pci")
        self.add_host(machines.BOARD, edit=mark)
        self.assertEqual(1, self.assertOneAnswer("fast:2")[0])
        self.assertEqual(0, self.assertOneAnswer("fast:4")[0])

    def test_a_gpu_provider_of_several_units(self):
        host = self.add_host(machines.BOARD)
        provider = self.providers(host)[machines.BOARD.gpus[0].address]
        path = f"/resource_providers/{provider}/inventories"
        body = self.placement.get(path).body
        body["inventories"]["CUSTOM_GPU_A100"].update(total=4, max_unit=4)
        self.assertEqual(200, self.placement.put(path, body).status)
        self.assertEqual(0, self.assertOneAnswer("a100:4")[0])
        self.assertEqual(3, self.predicted("a100:1")[0])

    def test_an_adopted_class_without_our_trait(self):
        def unmark(index, spec):
            del spec["resource_class"]
            if index in (4, 6):
                del spec["traits"]

        self.flags(resource_classes=["CUSTOM_PCI_10DE_2330"], group="nvlink")
        self.add_host(edit=unmark)
        self.assertEqual(8, self.assertOneAnswer("h100-by-id:1")[0])
        self.assertEqual(3, self.assertOneAnswer("h100-by-id:2")[0])


class Reading(base.TestCase):
    SPECS = (
        {"hw:cpu_policy": "dedicated"},
        {"hw:cpu_policy": "dedicated", "hw:emulator_threads_policy": "isolate"},
        {"hw:cpu_policy": "dedicated", "hw:cpu_thread_policy": "isolate"},
        {"hw:cpu_policy": "dedicated", "hw:cpu_thread_policy": "require"},
        {"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "0-2,^1"},
        {"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "^0"},
        {"resources:PCPU": "4"},
        {"resources:VCPU": "2"},
        {"resources:MEMORY_MB": "0"},
        {"resources:DISK_GB": "7"},
        {"resources:CUSTOM_LICENCE": "2"},
        {"resources1:CUSTOM_NVME": "1", "resources2:CUSTOM_NVME": "2", "group_policy": "isolate"},
        {"trait:HW_CPU_X86_AVX2": "required"},
        {"trait:CUSTOM_SLOW": "forbidden"},
        {"hw:maxphysaddr_mode": "passthrough"},
        {"hw:maxphysaddr_mode": "emulate", "hw:maxphysaddr_bits": "46"},
        {"hw:tpm_version": "2.0"},
        {"hw:tpm_version": "2.0", "hw:tpm_model": "tpm-crb"},
        {"hw:tpm_version": "1.2"},
        {"os:secure_boot": "required"},
        {"os:secure_boot": "optional"},
        {"hw:pci_numa_affinity_policy": "socket"},
        {"hw:pmem": "4GB,4GB,large"},
        {"hw:numa_nodes": "2"},
        {"hw:mem_page_size": "large"},
    )

    def test_a_flavor_is_read_as_nova_reads_it(self):
        rng = random.Random(7)
        aliases = {
            "h100": flavors.Alias("CUSTOM_GPU_H100", True, frozenset([traits.MANAGED])),
            "nic": flavors.Alias("CUSTOM_PCI_15B3_1021", False),
        }
        has_tpm_models = int(version.version_string().split(".")[0]) >= 30
        compared = 0
        for _ in range(400):
            extra = {specs.ALIAS: rng.choice(["h100:2", "h100:1,h100:1", "nic:2,h100:4"])}
            for group in rng.sample(self.SPECS, rng.randint(0, 4)):
                extra.update(group)
            rest = {"flavorid": "f", "root_gb": 10, "ephemeral_gb": 5, "swap": 0}
            flavor = objects.Flavor(vcpus=4, memory_mb=2048, extra_specs=extra, **rest)
            try:
                hardware.numa_get_constraints(flavor, objects.ImageMeta.from_dict({}))
            except exception.NovaException:
                continue  # nova-api refuses such a mix of specs.
            theirs = gpu_request(self.ctxt, flavor, None).demand
            ours = flavors.demand(flavors.Sizes(4, 2048, 15), extra, aliases, has_tpm_models)
            for field in ("devices", "resources", "required", "forbidden", "unpinned", "isolate"):
                self.assertEqual(getattr(theirs, field), getattr(ours, field), (field, extra))
            compared += 1
        self.assertGreater(compared, 250)
