"""What real clouds have besides GPUs: other providers, ports, and things that break."""

import copy
import threading
import uuid

import fixtures
from nova import context
from nova.tests.fixtures import libvirt as fakelibvirt

from nvlink_sched.model import cordons, holds, traits
from nvlink_sched.model.topology import HostKind
from nvlink_sched.nova_common import reads
from nvlink_sched.sandbox import guests

NVME = "CUSTOM_NVME"
BANDWIDTH = ("NET_BW_IGR_KILOBIT_PER_SEC", "NET_BW_EGR_KILOBIT_PER_SEC")
OFF_THE_BUS = "internal error: Unknown PCI header type '127' for device '{address}'"


class Extras:
    """For a subclass of ``base.TestCase``."""

    def count_as_large(self):
        """From now on the fleet is remembered and shortlisted, however few hosts it has."""
        self.useFixture(fixtures.MockPatchObject(reads, "FEW_HOSTS", 0))

    def put(self, path, body=None):
        reply = self.placement.put(path, body or {}, version="1.36")
        self.assertLess(reply.status, 300, reply.content)

    def amend(self, provider, part, value):
        path = f"/resource_providers/{provider}/{part}"
        self.put(path, {**self.placement.get(path, version="1.36").body, part: value})

    def add_provider(self, host, totals, marks=()):
        """A child of a host's root provider, or with no host, a root of its own."""
        made = str(uuid.uuid4())
        body = {"name": made, "uuid": made, "parent_provider_uuid": self.compute_rp_uuids.get(host)}
        self.placement.post("/resource_providers", body, version="1.36")
        for name in totals:
            if name.startswith("CUSTOM_"):
                self.put(f"/resource_classes/{name}")
        for name in marks:
            if name.startswith("CUSTOM_"):
                self.put(f"/traits/{name}")
        self.amend(made, "inventories", {name: {"total": n} for name, n in totals.items()})
        self.amend(made, "traits", list(marks))
        return made

    def share_a_disk(self, hosts, gib):
        shared = self.add_provider(None, {"DISK_GB": gib}, ["MISC_SHARES_VIA_AGGREGATE"])
        for provider in (shared, *map(self.compute_rp_uuids.get, hosts)):
            path = f"/resource_providers/{provider}/aggregates"
            known = self.placement.get(path, version="1.36").body["aggregates"]
            self.amend(provider, "aggregates", [*known, shared])
        return shared

    def render_no_numa_traits(self):
        """As the first release rendered ``device_spec``."""
        rendered = HostKind.gpu_traits

        def without_numa(*args):
            return [each for each in rendered(*args) if not each.startswith(traits.NUMA)]

        self.useFixture(fixtures.MockPatchObject(HostKind, "gpu_traits", without_numa))

    def hold_host(self, root, key, kind):
        tree = self.placement.get(f"/resource_providers?in_tree={root}", version="1.14").body
        marks = holds.Hold(kind, key).traits(each["uuid"] for each in tree["resource_providers"])
        for mark in marks:
            self.put(f"/traits/{mark}")
        self.amend(root, "traits", [*self._get_provider_traits(root), *marks])

    def add_link(self, host, ports):
        """Bandwidth for so many ports."""
        totals = dict.fromkeys(BANDWIDTH, 1000 * ports)
        return self.add_provider(host, totals, ["CUSTOM_PHYSNET2", "CUSTOM_VNIC_TYPE_NORMAL"])

    def port(self, template=None):
        """For ``networks=``: a new port, by default with a minimum bandwidth."""
        made = copy.deepcopy(template or self.neutron.port_with_resource_request)
        made["id"] = str(uuid.uuid4())
        made["mac_address"] = "52:54:00:" + ":".join(made["id"][at : at + 2] for at in (0, 2, 4))
        self.neutron._ports[made["id"]] = made
        return {"port": made["id"]}

    def cordons(self, host):
        """The notes on a host's cordons, by address."""
        return cordons.notes(self._get_provider_traits(self.compute_rp_uuids[host]))


class BrokenDevices(fixtures.Fixture):
    """libvirt fails to start a guest that has one of a host's devices."""

    def __init__(self, host, *addresses, error=OFF_THE_BUS):
        self.host, self.addresses, self.error = host, addresses, error
        self.hit = []

    def _setUp(self):
        start = fakelibvirt.Domain.createWithFlags

        def start_or_fail(domain, flags):
            attached = guests.addresses(domain.defined_as)
            for address in self.addresses if domain._connection.hostname == self.host else ():
                if address in attached:
                    self.hit.append(address)
                    message = self.error.replace("{address}", address)
                    raise fakelibvirt.make_libvirtError(fakelibvirt.libvirtError, message)
            return start(domain, flags)

        self.useFixture(
            fixtures.MockPatchObject(fakelibvirt.Domain, "createWithFlags", start_or_fail)
        )


class FailingSpawns(fixtures.Fixture):
    """A host fails every build, at once or when ``proceed`` is set."""

    def __init__(self, test, host, slowly=False):
        self._driver = test.computes[host].driver
        self.proceed, self.begun = threading.Event(), []
        if not slowly:
            self.proceed.set()

    def _setUp(self):
        def spawn(_context, instance, *args, **kwargs):
            self.begun.append(instance.uuid)
            self.proceed.wait(240)
            raise OSError("No space left on device")

        self.addCleanup(self.proceed.set)
        self.useFixture(fixtures.MockPatchObject(self._driver, "spawn", spawn))


class SilentCell(fixtures.Fixture):
    """A cell never answers a question put to several. ``asked`` counts the minutes that costs."""

    def __init__(self, name):
        self.name, self.asked = name, 0

    def _setUp(self):
        ask = context.scatter_gather_cells

        def ask_the_others(ctxt, cells, *args, **kwargs):
            silent = [cell for cell in cells if cell.name == self.name]
            self.asked += len(silent)
            answers = ask(ctxt, [cell for cell in cells if cell not in silent], *args, **kwargs)
            return {**answers, **{cell.uuid: context.did_not_respond_sentinel for cell in silent}}

        self.useFixture(fixtures.MockPatchObject(context, "scatter_gather_cells", ask_the_others))
