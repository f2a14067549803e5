"""Sweeps and chains."""

from tests.sandbox import base
from tests.sandbox.queueing import local_guests


class Sweeps(local_guests.WithCommands):
    def test_a_sweep_larger_than_the_quota_runs_through_and_keeps_its_disks(self):
        self.set_quota(base.ALICE, instances=3)
        key = self.submit_command(
            "try", "--gpus 1 --array 1-9:2%2", "echo $((NVLINK_ARRAY_INDEX * 10))"
        )
        follower = self.submit_command(
            "sum", "--gpus 1 --after try --delete-servers", "echo summed"
        )
        self.job(follower, reason="dependency")
        self.assertEqual("array-limit", self.queue.job("try_9", all_projects="true").reason)
        self.assertEqual(
            ["try", "sum"], [row["name"] for row in self.cli("job list", base.ALICE).rows]
        )

        self.say("job", "wait", "try")
        self.assertEqual([f"try_{n}: {n}0" for n in (1, 3, 5, 7, 9)], self.logs("try").splitlines())
        self.say("job", "wait", "sum")
        jobs = [
            self.tidied(job.id, "ended")
            for job in self.queue.jobs(name=key, all="true", all_projects="true")
        ]
        for job in jobs:
            self.assertLessEqual(
                sum(each.started_at <= job.started_at < each.ended_at for each in jobs), 2
            )
        self.assertGreaterEqual(
            self.tidied(follower, "ended").started_at, max(job.ended_at for job in jobs)
        )
        (line,) = (row for row in self.cli("job list --all", base.ALICE).rows if row["id"] == key)
        self.assertEqual(
            ("ended", "5 ended.", 0), (line["state"], line["sweep"], line["exit_code"])
        )

        self.assertEqual([], self.all_servers())
        images = self.connections[base.ALICE].image
        kept = [images.get_image(image) for job in jobs for image in job.kept_images]
        self.assertEqual(
            [(f"{job.name}-disk", "active", False) for job in jobs],
            [(i.name, i.status, i.is_protected) for i in kept],
        )
        self.assertIn("have become images", self.cli("job resume try_1", base.ALICE, exits=1).err)
        self.cli("job cancel try --delete-servers --wait", base.ALICE)
        self.assertEqual([], [each.name for each in images.images() if "try" in each.name])

    def test_a_sweep_has_its_first_failure_and_nothing_follows_it(self):
        self.submit_command(
            "half", "--gpus 1 --array 0,4 --delete-servers", "exit $NVLINK_ARRAY_INDEX"
        )
        follower = self.submit_command("next", "--gpus 1 --after half", "true")
        self.assertIn("1 failed, 1 ended.", self.say("job", "wait", "half", exits=4).err)
        job = self.job(follower, state="failed")
        self.assertEqual(
            (None, "Job half_4, which it was to follow, has not succeeded."),
            (job.started_at, job.message),
        )
        self.assertIn(
            "nothing can follow it",
            self.submit_command("late", "--gpus 1 --after half_4", "true", exits=1),
        )

    def test_one_cancel_ends_a_sweep_and_shelves_what_ran(self):
        self.submit_command("long", "--gpus 1 --array 1-20%1", "echo on; sleep 600")
        self.until_logged("long_1", "on")
        self.assertEqual(
            {"cancelled"}, set(self.cli("job cancel long --wait", base.ALICE).rows.values())
        )
        self.assertEqual(["SHELVED_OFFLOADED"], self.statuses(self.all_servers()))

    def test_a_sweep_goes_on_when_one_of_its_jobs_is_cancelled(self):
        """Its jobs share one trust."""
        self.submit_command(
            "two", "--gpus 1 --array 1-2%1", "echo on; [ $NVLINK_ARRAY_INDEX = 2 ] || sleep 600"
        )
        self.until_logged("two_1", "on")
        self.cli("job cancel two_1 --delete-servers", base.ALICE)
        self.say("job", "wait", "two_2")
