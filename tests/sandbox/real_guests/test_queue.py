"""A job's guests get their notice, shut down cleanly, and go on with their files."""

from nvlink_sched.sandbox import options
from nvlink_sched.sandbox.real import network
from tests.sandbox import base
from tests.sandbox.queueing import steps as queue_steps
from tests.sandbox.real_guests import steps

# As the tenant guide advises. The file is not synced, so only a clean shutdown keeps it.
SAVE_AT_NOTICE = f"""
    until notice=$(curl --silent http://{network.METADATA[0]}/openstack/latest/meta_data.json |
        grep -o '"nvlink_notice": "[a-z-]*'); do sleep 2; done
    echo "${{notice##*\\"}}" >> /root/saved
"""


class TestQueue(queue_steps.Steps, steps.RealGuestsTestCase):
    options = options.Options(base.topology("sxm-4gpu"), real_guests=True, queue=True)

    def until(self, probe, what):
        return base.wait_for(probe, what)

    def test_a_file_survives_a_preemption_a_time_limit_and_a_resume(self):
        flags = f"--gpus 2 --image sandbox --network sandbox --user-data {self.user_data}"
        key = self.cli(f"job submit train {flags} --preemptible", base.ALICE).rows["id"]
        (server,) = self.job(key, state="running").servers
        self.shell(server, "echo begun > /root/saved")

        urgent = self.submit("urgent", "--gpus 4", base.BOB)
        self.shell(server, SAVE_AT_NOTICE)
        self.job(urgent, state="running")
        self.assertEqual(queue_steps.SHELVED, self.server(server).status)
        self.cli("job cancel urgent --delete-servers", base.BOB)
        self.job(key, state="running")
        self.assertEqual("begun\npreempted", self.shell(server, "cat /root/saved"))

        self.cli("job cancel train --wait", base.ALICE)
        self.cli("job resume train --time-limit 2m --wait", base.ALICE)
        self.shell(server, SAVE_AT_NOTICE)
        self.assertIn("Its time is up", self.tidied(key, "ended").message)
        self.cli("job resume train --time-limit 1h --wait", base.ALICE)
        self.assertEqual("begun\npreempted\ntime-limit", self.shell(server, "cat /root/saved"))
        self.assertOnOneGroup(server, 2)
