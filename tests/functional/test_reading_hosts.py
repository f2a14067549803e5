"""The tool's list of compute nodes, against Nova's API."""

from unittest import mock

from nova import context, objects

from nvlink_sched.cloud import read_nova
from tests import machines
from tests.functional import base, reads


class ReadingHosts(base.TestCase):
    def setUp(self):
        super().setUp()
        self.names = [self.add_host(machines.BRIDGED) for _ in range(3)]
        self.calls = reads.InProcess(self)

    def test_an_unmapped_host_does_not_end_the_list(self):
        objects.HostMapping.get_by_host(context.get_admin_context(), self.names[0]).destroy()
        for size in (1, 2, 100):
            with mock.patch.object(read_nova, "HYPERVISORS_PER_PAGE", size):
                self.assertEqual(self.names[1:], [h.name for h in read_nova.hosts(self.calls)])

    def test_a_later_read_sees_changed_services_without_listing_hypervisors(self):
        earlier = read_nova.hosts(self.calls)
        first, second, _ = (each["id"] for each in self.api.get_services(binary="nova-compute"))
        self.api.put_service(first, {"status": "disabled", "disabled_reason": "fans"})
        self.api.put_service(second, {"forced_down": True})
        with mock.patch.object(read_nova, "hypervisors", side_effect=AssertionError):
            later = read_nova.hosts(self.calls, earlier)
        self.assertNotEqual(earlier, later)
        self.assertEqual(read_nova.hosts(self.calls), later)

    def test_a_later_read_sees_a_new_host(self):
        earlier = read_nova.hosts(self.calls)
        added = self.add_host(machines.BRIDGED)
        later = read_nova.hosts(self.calls, earlier)
        self.assertEqual([*self.names, added], [host.name for host in later])
