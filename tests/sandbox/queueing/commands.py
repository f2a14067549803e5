"""A job runs a command on all its servers, ends with it, and goes on after a stop."""

import json

from nvlink_sched.queue.guest import frames
from nvlink_sched.sandbox import cloud as sandbox_cloud
from tests.sandbox import base
from tests.sandbox.queueing import local_guests, steps

SETTINGS = steps.IMPATIENT + "notice_seconds = 8\nactivity_seconds = 1\n"
SAVES_AT_THE_SIGNAL = """
    echo "run $NVLINK_RESTARTS of rank $NVLINK_RANK has $(cat saved 2> /dev/null)"
    [ ! -f saved ] || exit 0
    sh -c 'trap "sleep 1; echo checkpoint $NVLINK_RANK > saved; exit" TERM; sleep 600 & wait'
    echo never
"""


class Commands(local_guests.WithCommands):
    def test_each_rank_learns_its_place_and_the_job_ends_with_its_command(self):
        line = "env | grep -E '^(NVLINK_[^G]|PET_)' | sort; cat $NVLINK_HOSTFILE; echo ${#TOKEN}"
        key = self.submit_command("train", "--gpus 4 --count 3 --env TOKEN=hunter2hunter2", line)
        self.say("job", "wait", "train")
        job = self.tidied(key, "ended")
        self.assertEqual(
            (0, [steps.SHELVED] * 3, []),
            (job.exit_code, self.statuses(job.servers), self.sandbox.guests()),
        )

        addresses = [self.server(each).addresses["sandbox"][0]["addr"] for each in job.ranks]
        for rank in range(3):
            lines = self.logs("train", "--rank", rank).splitlines()
            self.assertEqual([*addresses, "14"], lines[-4:])
            told = dict(each.split("=") for each in lines[:-4])
            del told["NVLINK_HOSTFILE"]
            ours = {"JOB": key, "RANK": rank, "SIZE": 3, "LEADER": addresses[0], "RESTARTS": 0}
            torch = {
                "NNODES": 3,
                "NODE_RANK": rank,
                "NPROC_PER_NODE": 4,
                "MASTER_ADDR": addresses[0],
                "MASTER_PORT": 29500,
            }
            self.assertEqual(
                {
                    **{f"NVLINK_{k}": str(v) for k, v in ours.items()},
                    **{f"PET_{k}": str(v) for k, v in torch.items()},
                },
                told,
            )

        shown = [
            self.cli("job show train", base.ALICE).out,
            json.dumps([self.server(each).metadata for each in job.servers]),
        ]
        shown += (log.read_text() for log in self.sandbox.layout.logs.iterdir())
        self.assertEqual([], [text[:100] for text in shown if "hunter2" in text])
        self.cli("job cancel train --delete-servers --wait", base.ALICE)
        self.assertIn("2: NVLINK_RANK=2", self.logs("train"))
        self.assertIn("no job", self.say("job", "logs", key, cloud=base.BOB, exits=2).err)

    def test_ranks_of_one_host_are_neighbours(self):
        key = self.submit_command("wide", "--gpus 2 --count 7", "sleep 600")
        ranks = self.until(lambda: self.job(key).ranks, "its ranks")
        hosts = [self.guest(each).host for each in ranks]
        self.assertEqual((sorted(hosts), 2), (hosts, len(set(hosts))))

    def test_one_failed_rank_stops_the_others(self):
        fail = self.guests.disks / "fail"
        line = rf"""
            echo hello
            [ $NVLINK_RANK = 1 ] || sleep 600
            until [ -e {fail} ]; do sleep 0.2; done
            seq 100000; printf 'Oh \033]0;no\n'; exit 7
        """
        key = self.submit_command("train", "--gpus 1 --count 2", line)
        self.until_logged("train", "hello", times=2)
        fail.touch()
        said = self.say("job", "wait", "train", exits=7).err
        self.assertIn("Rank 1 has exited with 7.", said)
        self.assertIn("train 1: 100000\ntrain 1: Oh \\x1b]0;no\n", said)
        self.assertEqual((7, []), (self.tidied(key, "failed").exit_code, self.sandbox.guests()))
        self.assertEqual("hello\n", self.logs("train", "--rank", 0, "--follow"))
        self.assertIn("bytes are only in /var/log/nvlink-job.log", self.logs("train", "--rank", 1))

    def test_a_preempted_command_saves_and_goes_on_from_its_disks(self):
        self.fill("hgx-2", 8)
        key = self.submit_command("cheap", "--gpus 4 --count 2 --preemptible", SAVES_AT_THE_SIGNAL)
        self.until_logged("cheap", "run 0", times=2)
        self.run_job("urgent", "--gpus 8", base.BOB)
        self.assertIsNone(self.job(key, state="preempted").exit_code)
        self.cli("job cancel urgent --delete-servers", base.BOB)
        self.say("job", "wait", "cheap")
        for rank in (0, 1):
            expected = f"run 0 of rank {rank} has \n\n[run 2]\n"
            expected += f"run 1 of rank {rank} has checkpoint {rank}\n"
            self.assertEqual(expected, self.logs("cheap", "--rank", rank))

    def test_a_command_that_saves_at_its_time_limit_has_not_succeeded(self):
        key = self.submit_command("brief", "--gpus 1 --time-limit 20s", SAVES_AT_THE_SIGNAL)
        self.assertIn("Its time is up.", self.say("job", "wait", "brief", exits=1).err)
        (server,) = self.tidied(key, "ended").servers
        self.assertNotIn("nvlink_run", self.server(server).metadata)
        self.cli("job resume brief --time-limit 1h", base.ALICE)
        self.say("job", "wait", "brief")
        self.assertIn("has checkpoint 0", self.logs("brief"))

    def test_a_command_that_stopped_for_a_withdrawn_notice_runs_again(self):
        self.configure("notice_seconds = 24")
        deaf = "[ $NVLINK_RANK$NVLINK_RESTARTS != 10 ] || { trap '' TERM; sleep 600; }"
        line = deaf + SAVES_AT_THE_SIGNAL
        key = self.submit_command("long", "--gpus 1 --count 2 --time-limit 35s", line)
        ranks = self.until(lambda: self.job(key).ranks, "its ranks")
        self.until((self.guests.disks / ranks[0] / "root/saved").exists, "rank 0 to save")
        self.cli("job extend long --by 1h", base.ALICE)
        self.until_logged("long", "run 1 of rank 0 has checkpoint 0")
        self.assertEqual(0, self.job(key).restarts)

    def test_restarts_keep_the_disks_avoid_gpus_with_errors_and_cordon_none(self):
        line = (
            "echo x >> tries; until [ -f go ]; do sleep 0.2; done; exit $(($(wc -l < tries) + 1))"
        )
        key = self.submit_command("flaky", "--gpus 8 --restarts 1", line)
        (server,) = self.job(key, state="running").servers
        home, first_host = self.guests.disks / server / "root", self.guest(server).host
        self.until((home / "tries").exists, "its command")
        with self.sandbox.layout.console(first_host, server).open("a") as console:
            console.write(frames.frame(kind="activity", at=0, idle_s=0, gpus=[{"errors": 1}]))
        (home / "go").touch()
        self.job(key, restarts=1, state="running")
        self.assertNotEqual(first_host, self.guest(server).host)
        self.say("job", "wait", "flaky", exits=3)
        self.assertEqual([server], self.tidied(key, "failed").servers)
        self.assertEqual(
            {"free"}, {row["state"] for row in self.cli(f"host show {first_host}").rows}
        )

    def test_after_a_dead_host_it_restarts_on_new_servers_and_keeps_the_old(self):
        key = self.submit_command(
            "service", "--gpus 8 --restarts 1", "echo run $NVLINK_RESTARTS; sleep 600"
        )
        self.until_logged("service", "run 0")
        (old,) = self.job(key).servers
        host = self.guest(old).host
        self.sandbox.stop(sandbox_cloud.compute(host))
        self.addCleanup(self.sandbox.restart, sandbox_cloud.compute(host))
        self.addCleanup(self.force_down, host, False)
        self.force_down(host)
        self.until_logged("service", "run 1")
        job = self.job(key, state="running", kept_servers=[old])
        self.assertNotEqual(host, self.guest(job.servers[0]).host)

    def test_an_image_that_never_starts_the_command_fails_in_time(self):
        self.guests.is_booting = False
        key = self.submit_command("mute", "--gpus 1 --timeout 10s --restarts 3", "true")
        said = self.say("job", "wait", "mute", exits=1).err
        self.assertIn("has not started its command within 10 s", said)
        self.assertIn("needs cloud-init", said)
        self.assertEqual((0, []), (self.tidied(key, "failed").restarts, self.sandbox.guests()))

    def test_forged_and_garbled_lines_change_no_other_job_and_no_bill(self):
        victim = self.submit_command("victim", "--gpus 2", "echo on; sleep 600", cloud=base.BOB)
        ended = frames.frame(kind="state", state="exited", run=1, status=0, job=victim)
        forger = self.submit_command("forger", "--gpus 4", f"echo '{ended}'; echo on; sleep 600")
        self.until_logged("forger", "on\n")
        self.assertIn(ended, self.logs("forger"))
        (server,), (other,) = self.job(forger).servers, self.job(victim, state="running").servers
        lines = [
            ended.replace("0", "1", 1),
            ended[:30],
            frames.frame(kind="state", state="exited", run=1, status=-1),
            frames.frame(kind="state", state="exited", run=2, status=0),
            frames.frame(kind="output", run=1, offset=1 << 70, text="%"),
            frames.frame(kind="activity", at=float("nan"), idle_s=1, gpus=[{"active": -5}]),
            frames.frame(kind="output", run=1, offset=1 << 40, text="read%0A"),
        ]
        console = self.sandbox.layout.console(self.guest(server).host, server)
        with console.open("a") as stream:
            stream.write("".join(lines))
        self.until_logged("forger", "read\n")
        self.assertEqual({server: 4, other: 2}, self.billed())

        # A guest can end its own job, and then loses its GPUs.
        with console.open("a") as stream:
            stream.write(ended)
        self.tidied(forger, "ended")
        self.assertEqual(
            ("running", [other]),
            (self.job(victim).state, [each.id for each in self.sandbox.guests()]),
        )

    def test_a_script_as_windows_saves_it(self):
        script = self.guests.disks / "my script.sh"
        script.write_bytes("\ufeffecho grüß\r\necho $1 done\r\n".encode())
        said = self.say(
            "job", "submit", "script", "--gpus", 1, "--image", "sandbox", "--script", script
        ).err
        self.assertIn("its servers are shelved. They keep their disks", said)
        self.assertEqual("grüß\ndone\n", self.logs("script", "--follow"))

    def test_what_cannot_work_is_refused_at_submit(self):
        for flags, why in (
            ("--no-network", "needs a network"),
            ("--time-limit 5s", "would never run"),
            ("--env NVLINK_RANK=1", "Rename NVLINK_RANK"),
            ("--env 1=secret", "takes NAME=VALUE"),
            ("--property nvlink_rank=1", "metadata that begins with nvlink_"),
            ("--array 5-1", "is no array"),
            ("--array 1-999999999", "at most 1000 jobs"),
            ("--after nothing", "There is no job"),
            ("--volume data", "no such service"),
            ("--own-servers", "Leave the image"),
        ):
            self.assertIn(why, self.submit_command("bad", f"--gpus 1 {flags}", "true", exits=2))
        self.assertIn(
            "--restarts needs --command", self.submit("bad", "--gpus 1 --restarts 1", exits=2)
        )
        self.assertEqual([], self.trusts())
