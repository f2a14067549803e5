"""No member closes the cloud, or has GPUs without paying for them."""

import contextlib
import datetime
import json
import sqlite3

from openstack import exceptions as sdk

from nvlink_sched.cloud import holds
from nvlink_sched.model import specs
from nvlink_sched.queue import client
from nvlink_sched.sandbox import cloud as sandbox_cloud
from nvlink_sched.sandbox import layout
from tests.sandbox import base
from tests.sandbox.queueing.keeping import QUEUE_ONLY
from tests.sandbox.queueing.steps import SHELVED


def _in_days(days):
    return (datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(days)).isoformat()


class Sharing:
    def fair_share_usage(self):
        """Alice's project's, in GPU-seconds. The API tells it only while her jobs wait."""
        with contextlib.closing(
            sqlite3.connect(self.sandbox.layout.root / "db/queue.sqlite")
        ) as db:
            ((text,),) = db.execute("SELECT decayed_usage FROM queue")
        return json.loads(text or "{}").get(self.connections[base.ALICE].current_project_id, 0)

    def test_bookings_add_up_against_the_allowance_and_the_quota(self):
        def book(days, cloud=base.ALICE, **how):
            flags = f"--flavor gpu.h100.x4 --start {_in_days(days)} --for 10m"
            return self.cli(f"reservation create far {flags}", cloud, **how)

        self.assertIn("no allowance to book h100 GPUs", book(29, exits=2).err)
        grant = "share set alpha --booking-allowance h100=8"
        self.assertIn("share:set", self.cli(grant, base.ALICE, exits=2).err)
        self.assertIn("no GPU model", self.cli(grant.replace("h100", "h10"), exits=2).err)
        self.allow_bookings("alpha", "h100=8")
        self.set_quota(base.ALICE, instances=1)
        book(29)
        self.assertIn("take 2 instances, and your project's quota is 1", book(28, exits=1).err)
        self.set_quota(base.ALICE, instances=-1)
        book(28)
        self.assertIn("It has booked 8, and this takes 4.", book(27, exits=1).err)
        (row,) = self.cli("share list", base.ALICE).rows
        self.assertEqual(("alpha", 8, 8), (row["project"], row["booking_allowance"], row["booked"]))
        (row,) = self.cli("share list", base.BOB).rows
        self.assertEqual(("beta", 0), (row["project"], row["booking_allowance"]))
        book(27, base.ADMIN)

    def test_a_booking_is_billed_for_its_idle_gpus_and_counts_in_fair_share(self):
        self.allow_bookings("alpha")
        line = "reservation create {} --flavor gpu.h100.x4 --count 2 --for 1h"
        used = self.fair_share_usage()
        self.cli(line.format("later") + f" --start {_in_days(1)}", base.ALICE)
        self.until(lambda: self.fair_share_usage() > used + 16, "the idle GPUs to count")
        self.assertEqual({}, self.billed())
        self.fill("hgx-1" if self.held("hgx-2") else "hgx-2", 8)
        (direct,) = self.all_servers()
        booking = self.cli(line.format("now"), base.ALICE).rows["id"]
        self.assertEqual({direct: 8, booking: 8}, self.billed())
        error = self.assertRaises(sdk.ConflictException, self.boot, "gpu.h100.x8", base.BOB)
        self.assertIn("are reserved", str(error))
        (server,) = self.run_job("half", "--gpus 4 --reservation now").servers
        self.assertEqual({direct: 8, booking: 4, server: 4}, self.billed())
        self.cli("reservation delete now", base.ALICE)
        self.billed()
        self.assertEqual({direct: 8, server: 4}, self.billed())

    def test_a_booking_does_not_block_the_moves_of_a_job_that_ends_before_it(self):
        self.allow_bookings("beta")
        (server,) = self.run_job("today", "--gpus 8 --time-limit 2h").servers
        flags = f"--flavor gpu.h100.x8 --count 2 --start {_in_days(7)} --for 1h"
        self.cli(f"reservation create next-week {flags}", base.BOB)
        first = self.guest(server).host
        self.cli(f"host drain {first} --apply")
        second = self.guest(server).host
        self.assertNotEqual(first, second)
        (service,) = self.admin.compute.services(host=first, binary="nova-compute")
        self.admin.compute.enable_service(service)

        self.force_down(second)
        self.admin.compute.evacuate_server(server)
        base.wait_for(lambda: self.server(server).compute_host == first, "the evacuation")
        self.sandbox.restart(sandbox_cloud.compute(second))
        self.force_down(second, False)

    def test_a_hold_without_a_known_end_lets_jobs_through_and_is_lifted(self):
        self.fill("hgx-1", 1)
        selfish = self.submit("selfish", "--gpus 8 --count 2 --time-limit 1m")
        self.until(lambda: len(self.held("hgx-2")) == 8, "its hold")
        self.run_job("hour", "--gpus 4 --time-limit 1h", base.BOB)
        # In the same class, this user's brief jobs of other tests would let it through.
        endless = self.submit("endless", "--gpus 1 --priority low", base.BOB)
        self.job(endless, reason="turn")
        error = self.assertRaises(sdk.ConflictException, self.boot, "gpu.h100.x1", base.BOB)
        self.assertIn("held for a queued job", str(error))

        self.configure("open_hold_seconds = 0")
        self.job(endless, state="running")
        self.until(lambda: not holds.names(self.admin), "the hold to be lifted")
        self.boot("gpu.h100.x1", base.BOB)
        self.job(selfish, state="waiting")

    def test_an_extension_does_not_keep_the_place_that_a_short_limit_won(self):
        self.run_job("full", "--gpus 8 --count 2 --time-limit 1h", base.ADMIN)
        honest = self.submit("honest", "--gpus 8 --count 2 --time-limit 2h", base.ADMIN)
        cheat = self.submit("cheat", "--gpus 8 --count 2 --time-limit 1s", base.ADMIN)
        # That ends the promise which this job has, for having been alone.
        self.cli("job extend honest --by 1s")
        self.job(cheat, place=1)
        self.cli("job extend cheat --by 365d")
        self.job(honest, place=1)

    def test_nor_does_it_keep_the_gpus_while_others_wait(self):
        self.run_job("half", "--gpus 4 --time-limit 20m", base.BOB)
        self.run_job("other", "--gpus 4 --time-limit 20m", base.BOB)
        self.run_job("cheat", "--gpus 8 --time-limit 30m")
        waiting = self.submit("waiting", "--gpus 8 --time-limit 1h", base.BOB)
        self.job(waiting, place=1)
        said = self.cli("job extend cheat --by 365d", base.ALICE, exits=1).err
        self.assertIn("its limit can be at most 5400 s", said)
        self.cli("job cancel waiting", base.BOB)
        self.cli("job extend cheat --by 365d", base.ALICE)

    def test_a_server_made_with_a_jobs_hint_is_that_jobs(self):
        self.own_flavor("batch", "h100:8", QUEUE_ONLY)
        self.configure("interval_seconds = 5\nlease_seconds = 1")
        key = self.submit("brief", "--flavor batch --time-limit 5s")
        (server,) = self.until(lambda: self.job(key).servers, "its server")
        self.sandbox.stop(sandbox_cloud.QUEUE)
        self.wait(server)
        shown = self.connections[base.ALICE].compute.get(f"/servers/{server}", microversion="2.100")
        (hint,) = shown.json()["server"]["scheduler_hints"][specs.HOLD_HINT]
        self.delete(server)
        copy = self.boot("batch", base.ALICE, scheduler_hints={specs.HOLD_HINT: hint})
        self.configure("")
        self.assertEqual([copy.id], self.tidied(key, "ended").servers)
        self.assertEqual([SHELVED], self.statuses([copy.id]))

    def test_a_resize_pays_for_both_flavors_until_it_is_confirmed(self):
        compute = self.connections[base.ALICE].compute
        server = self.boot(self.own_flavor("four", "h100:4"), base.ALICE)
        compute.resize_server(server, self.own_flavor("one", "h100:1"))
        self.wait(server, "VERIFY_RESIZE")
        self.assertEqual({server.id: 5}, self.billed())
        compute.confirm_server_resize(server)
        self.wait(server)
        self.assertEqual({server.id: 1}, self.billed())

    def test_a_shelve_that_glance_refuses_does_not_stop_the_bill(self):
        server = self.boot("gpu.h100.x2", base.ALICE)
        self.fail_requests("glance", "403 POST /v2/images$")
        compute = self.connections[base.ALICE].compute
        self.assertRaises(sdk.HttpException, compute.shelve_server, server)
        self.assertEqual({server.id: 2}, self.billed())

    def test_a_catalog_with_only_a_public_queue_and_keystone_in_another_region(self):
        identity = self.admin.identity
        services = {each.type: each.id for each in identity.services()}
        identity.create_region(id="Elsewhere")
        self.addCleanup(identity.delete_region, "Elsewhere")
        for endpoint in identity.endpoints(service_id=services["identity"]):
            identity.update_endpoint(endpoint, region_id="Elsewhere")
            self.addCleanup(identity.update_endpoint, endpoint.id, region_id=layout.REGION)
        (internal,) = identity.endpoints(service_id=services["nvlink-queue"], interface="internal")
        identity.update_endpoint(internal, is_enabled=False)
        self.addCleanup(identity.update_endpoint, internal.id, is_enabled=True)
        self.configure("[keystone_authtoken]\nregion_name = Elsewhere")

        password = self.sandbox.state.passwords["alice"]
        queue = self.client_for("alice", password, "alpha", interface="internal")
        job = queue.submit(self.new_job("gpu.h100.x1"))
        self.job(job.id, state="running")
        queue.cancel(job.id, delete_servers=True)
        self.until(lambda: not self.trusts(), "the queue to delete the trust")
        self.assertIn(self.job(job.id).state, client.OVER)
