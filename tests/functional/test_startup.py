"""The interlock, and what stops the scheduler or the move pin from starting."""

import subprocess
import sys
import traceback

import fixtures
import nova.conf
from keystoneauth1 import exceptions as keystone
from nova.compute import resource_tracker
from nova.scheduler import host_manager, manager
from nova.scheduler.client import report

from nvlink_sched import compute, exceptions
from nvlink_sched.model import refusals, specs
from tests.functional import base

CONF = nova.conf.CONF


class Startup(base.TestCase):
    def assertWillNotStart(self, words, start=manager.SchedulerManager):
        self.assertIn(words, str(self.assertRaises(exceptions.Error, start)))

    def test_refuses_to_start(self):
        good = CONF.filter_scheduler.enabled_filters
        for bad in (["NUMATopologyFilter", "NVLinkFilter"], [*good, "NVLinkFilter"]):
            self.flags(enabled_filters=bad, group="filter_scheduler")
            self.assertWillNotStart("NUMATopologyFilter runs before NVLinkFilter")
        self.flags(enabled_filters=["ComputeFilter", *good], group="filter_scheduler")
        manager.SchedulerManager()

        for owner, name in (
            (host_manager.HostManager, "get_filtered_hosts"),
            (manager.SchedulerManager, "_get_sorted_hosts"),
            (manager.SchedulerManager, "placement_client"),
        ):
            with fixtures.MockPatchObject(owner, name, lambda self, other: None):
                self.assertWillNotStart(name)
        with fixtures.MockPatchObject(resource_tracker.ResourceTracker, "_move_claim", lambda: 0):
            self.assertWillNotStart("_move_claim does not take", compute.install)

        self.flags(pci_in_placement=False, group="filter_scheduler")
        self.assertWillNotStart("pci_in_placement = true")

    def test_starts_while_placement_is_down(self):
        self.add_host()
        down = keystone.ConnectFailure()
        with fixtures.MockPatchObject(report, "report_client_singleton", side_effect=down):
            self.restart_scheduler()
        self.assertOnOneGroup(self.boot(2))

    def test_interlock(self):
        self.add_host()
        unlocked = {specs.INTERLOCK: None}
        self.assertOnOneGroup(self.boot(4, unlocked))

        # As if only nova-api had it off.
        self.flags(pci_in_placement=False, group="filter_scheduler")
        self.assertRefused(self.boot(2, unlocked), refusals.MISCONFIGURED)

        without = [name for name in CONF.filter_scheduler.enabled_filters if name != "NVLinkFilter"]
        self.restart_scheduler(pci_in_placement=True, enabled_filters=without)
        self.assertRefused(self.boot(2))
        self.assertEqual("ACTIVE", self.boot(1, unlocked)["status"])

    def test_other_requests_cost_no_call(self):
        self.add_host(nics=2)
        get, urls = report.SchedulerReportClient.get, []

        def spy(client, url, *args, **kwargs):
            if any(call.name == "select_destinations" for call in traceback.extract_stack()):
                urls.append(url.split("/")[1].split("?")[0] + ("limit=1000" in url) * " limited")
            return get(client, url, *args, **kwargs)

        self.useFixture(fixtures.MockPatchObject(report.SchedulerReportClient, "get", spy))
        for devices in (0, "nic:1"):
            self.assertEqual("ACTIVE", self.boot(devices, {specs.INTERLOCK: None})["status"])
        self.assertEqual(["allocation_candidates limited", "allocations"] * 2, urls)

    def test_nvlink_nova_compute_is_nova_compute_with_the_pin(self):
        script = (
            "import atexit, sys; from nvlink_sched.compute import main; sys.argv[1:] = ['--help'];"
            "tracker = lambda: sys.modules['nova.compute.resource_tracker'].ResourceTracker;"
            "atexit.register(lambda: print('pinned', tracker()._move_claim.nvlink_sched));"
            "main.main()"
        )
        printed = subprocess.check_output([sys.executable, "-c", script], text=True)
        self.assertIn("usage: nova-compute", printed)
        self.assertIn("pinned True", printed)
