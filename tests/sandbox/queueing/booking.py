"""Reservations and the ledger."""

import datetime
import time

from openstack import exceptions as sdk

from nvlink_sched.sandbox import cloud as sandbox_cloud
from tests.sandbox import base


def _in(seconds):
    now = datetime.datetime.now(datetime.timezone.utc).replace(microsecond=0)
    return now + datetime.timedelta(seconds=seconds)


def _next_second():
    """The ledger counts in whole seconds, as Nova does."""
    time.sleep(1)
    return _in(0)


class Booking:
    def setUp(self):
        super().setUp()
        for project in ("alpha", "beta"):
            self.allow_bookings(project, "h100=32")

    def book(self, name, flags, cloud=base.ALICE, **how):
        return self.cli(f"reservation create {name} --flavor gpu.h100.x8 {flags}", cloud, **how)

    def test_a_booking_is_accepted_only_if_it_can_be_kept(self):
        self.fill("hgx-1", 1)
        self.run_job("hour", "--gpus 8 --model h100 --time-limit 1h", base.BOB)
        soon, later = (f"--start {_in(s).isoformat()} --for 1h" for s in (1800, 7200))
        self.assertIn("Too few GPUs", self.book("soon", soon, exits=1).err)
        self.assertIn("Too few GPUs", self.book("two", f"{later} --count 2", exits=1).err)
        self.assertEqual("booked", self.book("later", later).rows["state"])
        self.assertIn("Too few GPUs", self.book("same", later, base.BOB, exits=1).err)
        self.assertEqual([], self.cli("reservation list", base.BOB).rows)
        self.assertIn("promised", self.cli("job extend hour --by 2h", base.BOB, exits=1).err)

    def test_short_jobs_use_a_booking_until_it_starts(self):
        self.fill("hgx-1", 8)
        self.book("demo", f"--start {_in(3600).isoformat()} --for 1h")
        self.assertRaises(sdk.ConflictException, self.boot, "gpu.h100.x1", base.BOB)
        long = self.submit("long", "--gpus 1 --model h100 --time-limit 2h", base.BOB)
        self.job(long, reason="reservation")
        self.run_job("short", "--gpus 4 --model h100 --time-limit 30m", base.BOB)
        self.cli("reservation delete demo", base.ALICE)
        self.job(long, state="running")

    def test_a_booking_is_used_or_expires(self):
        self.configure("reservation_grace_seconds = 12")
        self.book("unused", "--for 1h")
        other = self.submit("other", "--gpus 8 --model h100 --count 2", base.BOB)
        self.cli("job cancel other", base.BOB)
        self.job(other, state="cancelled")
        start = _in(10)
        booking = self.book("used", f"--start {start.isoformat()} --for 1h").rows
        said = self.submit("thief", f"--gpus 8 --reservation {booking['id']}", base.BOB, exits=2)
        self.assertIn("There is no reservation", said)

        job = self.run_job("booked", "--gpus 8 --model h100 --reservation used")
        self.assertGreaterEqual(job.started_at, start)
        self.assertEqual(start + datetime.timedelta(seconds=3600 - 15), job.stops_at)
        self.run_job("after", "--gpus 8 --model h100", base.BOB)
        states = {
            r["name"]: r["state"] for r in self.cli("reservation list --all", base.ALICE).rows
        }
        self.assertEqual(("expired", "active"), (states["unused"], states["used"]))

    def test_a_booking_and_its_job_stay_on_the_booked_gpus(self):
        *_, pair = self.fill("hgx-1", 4, 2, 2)
        self.cli("reservation create mine --flavor gpu.h100.x2 --for 1h", base.ALICE)
        self.delete(pair)  # The scheduler would rather fill this gap.
        (server,) = self.run_job("booked", "--gpus 2 --model h100 --reservation mine").servers
        self.assertEqual("hgx-2", self.guest(server).host)
        booked = [("used", "reservation")] * 2
        self.until(lambda: self.held("hgx-2") == booked, "the reservation's hold on its server")
        self.assertEqual([], self.held("hgx-1"))

    def test_the_ledger(self):
        compute = self.admin.compute
        resized = self.boot("gpu.h100.x1", base.ALICE)
        shelved, deleted = (self.boot(f"gpu.h100.x{n}", base.BOB) for n in (2, 4))
        before = (_next_second(), _next_second())

        def gpus(period, flags="", cloud=base.ADMIN, key="project"):
            start, end = period
            line = f"usage --start {start.isoformat()} --end {end.isoformat()} {flags}"
            result = self.cli(line, cloud)
            self.assertIn("by the queue's ledger", result.err)
            hours = (end - start).total_seconds() / 3600
            return {r[key]: round(r["gpu_hours"] / hours) for r in result.rows if r["gpu_hours"]}

        self.assertEqual({"alpha": 1, "beta": 6}, gpus(before))
        # What happens while the queue is down is recorded when it is back.
        self.sandbox.stop(sandbox_cloud.QUEUE)
        compute.resize_server(resized, compute.find_flavor("gpu.h100.x4"))
        self.wait(resized, "VERIFY_RESIZE")
        compute.confirm_server_resize(resized)
        compute.shelve_server(shelved)
        self.wait(shelved, "SHELVED_OFFLOADED")
        self.delete(deleted)
        between = (_next_second(), _next_second())
        self.sandbox.restart(sandbox_cloud.QUEUE)
        compute.unshelve_server(shelved)
        self.wait(shelved)
        after = (_next_second(), _next_second())

        self.assertEqual({"alpha": 4, "beta": 2}, gpus(after))
        self.assertEqual({"alpha": 4}, gpus(between))
        self.assertEqual({"alpha": 1, "beta": 6}, gpus(before))
        own = gpus(before, "--by server", base.BOB, "server_id")
        self.assertEqual({shelved.id: 2, deleted.id: 4}, own)
        alice = self.connections[base.ALICE]
        self.assertEqual(
            {alice.current_user_id: 4}, gpus(after, "--by user", base.ALICE, "user_id")
        )
        self.cli(f"usage --project {alice.current_project_id}", base.BOB, exits=2)
