"""Members do random things while hosts, Glance and the queue fail, and an oracle judges the result.

NVLINK_QUEUE_SEED and NVLINK_QUEUE_STEPS choose and lengthen the run. The seed fixes the choices,
but not how they interleave with the services.
"""

import collections
import contextlib
import os
import random
import sys
import time

from nvlink_sched import exceptions
from nvlink_sched.model.topology import Topology
from nvlink_sched.topology import examples
from tests.sandbox import base
from tests.sandbox.queueing import actors, keeping, oracle, steps

SEED = int(os.environ.get("NVLINK_QUEUE_SEED", "1"))
STEPS = int(os.environ.get("NVLINK_QUEUE_STEPS", "125"))
STEPS_BETWEEN_CHECKS = 250
PAUSE_S = 0.15
"""Without it, the members would leave the queue too little of a small machine."""
SETTINGS = steps.IMPATIENT + "interval_seconds = 1\nopen_hold_seconds = 5\nupload_seconds = 20\n"


class TestModel(steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(
        Topology((*examples.hgx(1).kinds, base.topology("mig").kinds[0])), SETTINGS
    )
    published = True

    def test_random_operations(self):
        self.cli("flavor publish --apply")
        for size in (1, 2, 4, 8):
            self.create_flavor(f"x{size}", f"h100:{size}")
        self.create_flavor("scratch", "h100:1", ephemeral=1)
        self.create_flavor("batch", "h100:2", keeping.QUEUE_ONLY)
        for project in ("alpha", "beta"):
            for model, gpus in actors.ALLOWANCE.items():
                self.allow_bookings(project, f"{model}={gpus}")

        world = actors.Actors(self, random.Random(SEED))
        judge = oracle.Oracle(self, world.wishes)
        for done in range(1, STEPS + 1):
            world.step()
            time.sleep(PAUSE_S)
            if done % STEPS_BETWEEN_CHECKS == 0 or done == STEPS:
                self.check(world, judge, done)

        jobs = list(self.queue.jobs(all="true", all_projects="true"))
        print(
            f"Seed {SEED}. Taken: {dict(world.done)}. Refused: {dict(world.refused)}. Jobs: "
            f"{dict(collections.Counter(job.state for job in jobs))}, of which "
            f"{sum(bool(job.started_at) for job in jobs)} ran, with "
            f"{sum(job.preemptions for job in jobs)} preemptions.",
            file=sys.stderr,
        )
        self.assertGreater(sum(bool(job.started_at) for job in jobs), STEPS // 100)

    def check(self, world, judge, done):
        world.mend_everything()
        self.assertEndsUpWithout(judge.closures, done)
        # Jobs that have a time limit and run are left to end by themselves.
        for job in self.queue.jobs(all_projects="true"):
            if job.state != "running" or not job.time_limit_s or job.preemptible:
                with contextlib.suppress(exceptions.DoesNotFit):  # It has just ended.
                    self.queue.cancel(job.id)
        for breaches in (judge.gpus_not_given_back, judge.losses, judge.billing_errors):
            self.assertEndsUpWithout(breaches, done)
        self.assertEqual([], list(judge.changes_to_the_past()))
        self.make_room(world, judge)

    def assertEndsUpWithout(self, breaches, done):
        deadline = time.monotonic() + steps.PATIENCE_S
        while (found := list(breaches())) and time.monotonic() < deadline:
            time.sleep(2)
        self.assertEqual([], found, f"seed {SEED}, after {done} operations")

    def make_room(self, world, judge):
        """Delete all but a few shelved servers, so that the cloud does not fill up for good."""
        servers = sorted(judge.servers(), key=lambda each: each["created"])
        shelved = [each["id"] for each in servers if each["status"] == steps.SHELVED]
        doomed = {each["id"] for each in servers} - set(shelved[-6:])
        world.wishes.deleted |= doomed
        world.wishes.locked_by_admin -= doomed
        for image in judge.images():
            if not image["name"].endswith("-shelved"):
                self.admin.image.delete_image(image["id"])
        for server_id in doomed:
            self.admin.compute.delete_server(server_id)
