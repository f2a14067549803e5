"""What a request costs on a large fleet, counted in reads, hosts and claims, not in seconds."""

import collections
import contextlib
import json
import threading
import time
import uuid

import fixtures
import nova.conf
import oslo_messaging
from nova import context, objects
from nova.pci import request as pci_request
from nova.scheduler import host_manager
from nova.scheduler.client import report
from nova.scheduler.filters import io_ops_filter, numa_topology_filter

from nvlink_sched.model import specs
from nvlink_sched.nova_common import reads
from nvlink_sched.scheduler import seam
from nvlink_sched.scheduler.placement import candidate_cache, claim_lock, client
from tests.functional import base, extras, fleet
from tests.functional.middleware import MiddlewareCase

CONF = nova.conf.CONF
SAME_CLIQUE = {specs.CLIQUE: "same"}
RACKS, RACK = 12, 4


class Counted(extras.Extras):
    def count(self, owner, name, tally):
        """``tally`` takes a call's result and arguments, and gives what to add to ``self.cost``."""
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            result = original(*args, **kwargs)
            self.cost.update(tally(result, *args))
            return result

        self.useFixture(fixtures.MockPatchObject(owner, name, counted))

    def start_counting(self):
        def query(reply, _client, url):
            if not url.startswith("/allocation_candidates") or reply.status_code != 200:
                return {}
            kind = "host reads" if "in_tree" in url else "fleet reads"
            return {kind: 1, "candidates": len(reply.json()["allocation_requests"])}

        self.cost = collections.Counter()
        self.count(report.SchedulerReportClient, "get", query)
        self.count(report.SchedulerReportClient, "get", lambda *_: ["calls"])
        self.count(context, "scatter_gather_cells", lambda *_: ["cell calls"])
        self.count(report.SchedulerReportClient, "claim_resources", lambda *_: ["claims"])
        self.count(host_manager.HostState, "update", lambda *_: ["loaded"])
        self.count(numa_topology_filter.NUMATopologyFilter, "host_passes", lambda *_: ["filtered"])

    def add_racks(self):
        """The one real host is full, and copies build nothing: see ``select``."""
        real = self.add_host()
        self.fleet = fleet.Fleet(self, real)
        self.racks = [self.fleet.add([set()] * RACK, f"rack{n}") for n in range(RACKS)]
        self.occupy(real, *range(8))
        self.start_counting()

    def at_once(self, call, times):
        results = []
        threads = [threading.Thread(target=lambda: results.append(call())) for _ in range(times)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        self.assertEqual(times, len(results))
        return results


class Selecting(Counted):
    def spec(self, gpus, extra=None):
        flavor = objects.Flavor.get_by_flavor_id(self.ctxt, self.flavor(gpus, extra))
        requests = pci_request.get_pci_requests_from_flavor(flavor)
        return objects.RequestSpec.from_components(
            self.ctxt, str(uuid.uuid4()), {}, flavor, None, requests, {}, None, None,
            project_id="project", user_id="user",
        )  # fmt: skip

    def select(self, spec, count=1):
        """Each server's host and alternates, or the words of the refusal."""
        try:
            return self.scheduler.manager.select_destinations(
                context.get_admin_context(),
                spec_obj=spec.obj_clone(),
                instance_uuids=[str(uuid.uuid4()) for _ in range(count)],
                return_objects=True,
                return_alternates=True,
            )
        except oslo_messaging.ExpectedException as error:
            return str(error.exc_info[1])


class Scheduler(Selecting, base.TestCase):
    def test_a_stream_reads_the_fleet_once_and_packs(self):
        self.flags(memory_seconds=3600, group="nvlink")
        self.add_racks()
        chosen = [self.select(self.spec(2))[0] for _ in range(4)]
        self.assertEqual(1, len({first.service_host for first, *_ in chosen}))
        self.assertEqual({3}, {len({each.service_host for each in hosts}) for hosts in chosen})
        held = (
            json.loads(alternate.allocation_request)["allocations"] for _, alternate, _ in chosen
        )
        self.assertEqual(4, len(set(map(frozenset, held))))
        self.assertEqual(
            (1, 9, 12), tuple(map(self.cost.get, ("fleet reads", "host reads", "loaded")))
        )

    def test_an_old_memory_is_renewed_while_no_request_waits(self):
        self.flags(memory_seconds=3600, group="nvlink")
        self.add_racks()
        self.select(self.spec(2))
        worker = candidate_cache.of_worker(self.scheduler.manager.host_manager)
        (old,) = worker._kept.values()
        old.began -= 3600
        (tight,) = self.fleet.add([{0, 1, 2, 3, 4, 6}])
        may_read, hosts = threading.Event(), client.Placement.hosts

        def after_the_request(*args):
            if threading.current_thread().name == candidate_cache.RENEWER:
                may_read.wait(120)
            return hosts(*args)

        with fixtures.MockPatchObject(client.Placement, "hosts", after_the_request):
            self.cost.clear()
            for _ in range(2):
                self.assertNotEqual(tight, self.select(self.spec(2))[0][0].service_host)
            self.assertEqual(0, self.cost["fleet reads"])
            may_read.set()
            self.until(lambda: not old.is_being_renewed, "the renewal")
        self.assertEqual(tight, self.select(self.spec(2))[0][0].service_host)
        self.assertEqual(1, self.cost["fleet reads"])

    def test_a_job_is_shown_about_as_many_hosts_as_it_needs(self):
        self.add_racks()
        chosen = self.select(self.spec(4), 8)
        self.assertEqual(4, len({first.service_host for first, *_ in chosen}))
        self.assertEqual({3}, set(map(len, chosen)))
        self.assertLessEqual(self.cost["loaded"], 8)

        self.cost.clear()
        job = {first.service_host for first, *_ in self.select(self.spec(8, SAME_CLIQUE), RACK)}
        self.assertIn(job, list(map(set, self.racks)))
        self.assertEqual(RACK, self.cost["loaded"])

    def test_a_filter_that_limits_servers_costs_one_pass_not_one_for_each_clique(self):
        self.flags(max_instances_per_host=1, group="filter_scheduler")
        enabled = [*CONF.filter_scheduler.enabled_filters, "NumInstancesFilter"]
        self.restart_scheduler(enabled_filters=enabled)
        self.add_racks()
        self.assertIn("No valid host", self.select(self.spec(2, SAME_CLIQUE), RACK + 1))
        self.assertEqual((2, RACK), (self.cost["fleet reads"], self.cost["claims"]))
        self.assertLessEqual(self.cost["loaded"], 2 * RACKS * RACK)

        self.flags(memory_seconds=0, group="nvlink")
        roomy = self.fleet.add([set()] * (RACK + 1), "roomy")
        job = self.select(self.spec(2, SAME_CLIQUE), RACK + 1)
        self.assertCountEqual(roomy, [first.service_host for first, *_ in job])

    def test_hosts_that_are_down_are_not_read_or_filtered(self):
        self.flags(memory_seconds=3600, group="nvlink")
        self.add_racks()
        for name in self.fleet.add([{0}] * 32):
            self.set_service_down(name)
        self.select(self.spec(4))
        self.cost.clear()
        ((first, *alternates),) = self.select(self.spec(4))
        self.assertEqual(2, len(alternates))
        self.assertIn(first.service_host, [name for rack in self.racks for name in rack])
        # One more read of a host checks the claim.
        self.assertEqual(
            (0, 4, 3), tuple(self.cost[n] for n in ("fleet reads", "host reads", "filtered"))
        )

    def set_service_down(self, name):
        service = objects.Service.get_by_compute_host(self.ctxt, name)
        service.forced_down = True
        service.save()

    def test_hosts_that_a_filter_bars_are_not_read_one_by_one(self):
        self.add_racks()
        spec = self.spec(4)
        self.select(spec)
        self.flags(max_io_ops_per_host=0, group="filter_scheduler")
        self.scheduler.manager.host_manager.enabled_filters.append(io_ops_filter.IoOpsFilter())
        self.cost.clear()
        self.assertIsInstance(self.select(spec), str)
        self.assertLessEqual(self.cost["host reads"], 4)
        self.assertLessEqual(self.cost["loaded"], RACK * RACKS + 4)
        self.assertEqual(1, self.cost["fleet reads"])

    def test_refusals_at_once_share_their_reads(self):
        self.add_racks()
        spec, all_arrived, stand_in = self.spec(3), threading.Barrier(10), seam.stand_in
        waited = set()

        def once_all_have_arrived(*args):
            if threading.current_thread() not in waited:
                waited.add(threading.current_thread())
                all_arrived.wait(120)
            return stand_in(*args)

        self.useFixture(fixtures.MockPatchObject(seam, "stand_in", once_all_have_arrived))
        for words in self.at_once(lambda: self.select(spec), 10):
            self.assertIn("Free groups have 1, 2, 4 or 8.", words)
        self.assertEqual((1, 0), (self.cost["fleet reads"], self.cost["loaded"]))

    def test_ports_do_not_multiply(self):
        host = self.add_host()
        for _ in range(8):
            self.add_link(host, ports=1)
        self.start_counting()
        server = self.boot(2, networks=[self.port() for _ in range(4)])
        self.assertOnOneGroup(server)
        self.assertEqual(4 * 8, self.cost["candidates"])
        held = self.allocation(server["id"]).values()
        self.assertEqual(4, sum(extras.BANDWIDTH[0] in each["resources"] for each in held))
        self.assertRefused(self.boot(2, networks=[self.port() for _ in range(5)]), "meets the rest")

    def test_a_request_goes_past_one_whose_call_has_stalled(self):
        self.add_host()
        for owner, name in (
            (context, "scatter_gather_cells"),
            (report.SchedulerReportClient, "get_allocation_candidates"),
            (report.SchedulerReportClient, "claim_resources"),
        ):
            spec = self.spec(1)
            with Stall(owner, name) as stall:
                stuck = stall.run(lambda spec=spec: self.select(spec))
                self.assertOnOneGroup(self.boot(1))
                self.assertTrue(stuck.is_alive(), name)
            stuck.join()
            self.assertIsInstance(stall.result, list)

    def test_a_request_makes_do_with_the_read_that_was_under_way_when_it_came(self):
        self.useFixture(fixtures.MockPatchObject(reads, "GRACE_S", 3600))
        self.flags(memory_seconds=3600, group="nvlink")
        self.add_racks()
        spec, results = self.spec(2), []
        with Stall(report.SchedulerReportClient, "get_allocation_candidates") as stall:
            first = stall.run(lambda: self.select(spec))
            second = threading.Thread(target=lambda: results.append(self.select(spec)))
            second.start()
            (topic,) = candidate_cache.of_worker(
                self.scheduler.manager.host_manager
            )._reads._topics.values()
            while topic.callers < 2 and second.is_alive():
                time.sleep(0.01)
        first.join()
        second.join()
        self.assertEqual([list, list], list(map(type, (stall.result, *results))))
        self.assertEqual(1, self.cost["fleet reads"])

    def test_a_request_that_was_passed_claims_only_in_its_turn(self):
        self.add_host()
        self.start_counting()
        spec = self.spec(2)
        self.useFixture(fixtures.MockPatchObject(claim_lock, "_locks", {}))
        with contextlib.ExitStack() as my_turn:
            with Stall(host_manager.HostManager, "get_weighed_hosts") as stall:
                slow = stall.run(lambda: self.select(spec))
                ((model, line),) = claim_lock._locks.items()
                my_turn.enter_context(claim_lock.held(model))
                line._patience = 3600
            while slow.is_alive() and not line._waiting:
                time.sleep(0.01)
            self.assertEqual(0, self.cost["claims"])
        slow.join()
        self.assertEqual((list, 1), (type(stall.result), self.cost["claims"]))


class Stall(fixtures.Fixture):
    """One thread's calls of a function hang until the fixture ends."""

    def __init__(self, owner, name):
        self.owner, self.name = owner, name
        self._reached, self._over = threading.Event(), threading.Event()
        self._thread = self.result = None

    def _setUp(self):
        original = getattr(self.owner, self.name)

        def stalled(*args, **kwargs):
            if threading.current_thread() is self._thread:
                self._reached.set()
                self._over.wait()
            return original(*args, **kwargs)

        self.addCleanup(self._over.set)
        self.useFixture(fixtures.MockPatchObject(self.owner, self.name, stalled))

    def run(self, call):
        """Returns the thread once it hangs."""
        self._thread = threading.Thread(target=lambda: setattr(self, "result", call()))
        self._thread.start()
        assert self._reached.wait(120)
        return self._thread


class Api(Counted, MiddlewareCase):
    def test_the_fleet_is_read_once_in_an_interval(self):
        self.add_racks()
        self.flags(read_interval=60, group="nvlink")
        self.flavor(1), self.flavor(8)
        for _ in range(3):
            self.assertEqual(2 * RACKS * RACK, self.available(4)["servers"])
        self.assertEqual(1, self.cost["fleet reads"])

    def test_an_earlier_read_lets_no_create_pass_whose_gpus_are_gone(self):
        self.count_as_large()
        self.flags(read_interval=3, group="nvlink")
        host, whole = self.add_host(), self.flavor(8)
        self.assertEqual(1, self.available(8)["servers"])
        self.occupy(host, 0)
        self.assertEqual(409, self.post(whole).status_code)

    def test_a_create_is_refused_only_by_a_read_that_follows_it(self):
        self.count_as_large()
        self.flags(read_interval=2, group="nvlink")
        host = self.add_host()
        free = self.occupy(host, 0)
        self.start_counting()
        whole, began = self.flavor(8), time.monotonic()
        self.assertEqual([409] * 8, self.at_once(lambda: self.post(whole).status_code, 8))
        self.assertLessEqual(self.cost["fleet reads"], 1 + (time.monotonic() - began) // 2)
        free()
        self.assertOnOneGroup(self.boot(8))
