"""The queue is upgraded from the last release's own code, with a job in every phase."""

import datetime
import json

import sqlalchemy as sa

from nvlink_sched import exceptions
from nvlink_sched.queue.store import records
from nvlink_sched.sandbox import backends, options
from nvlink_sched.sandbox import cloud as sandbox_cloud
from tests.production import releases
from tests.sandbox import base
from tests.sandbox.queueing import steps
from tests.sandbox.queueing.steps import SHELVED

RELEASE = "8018396"


class Upgrading(steps.Steps):
    options = options.Options(queue=True)
    flags = ()

    @classmethod
    def start_sandbox(cls, wanted):
        sandbox, cls.release = releases.start_sandbox(cls, RELEASE, *cls.flags)
        return sandbox

    def old(self, line, cloud=base.ALICE):
        return self.nvlink_json(*line.split(), cloud=cloud, env=self.release)

    def old_job(self, name, flags, cloud=base.ALICE):
        return self.old(f"job submit {name} --image sandbox --no-network {flags}", cloud)["id"]

    def sql(self, statement, **values):
        url = self.sandbox.state.database_url("queue")
        engine = sa.create_engine(url.replace(":///db", f":///{self.sandbox.layout.root}/db"))
        self.addCleanup(engine.dispose)
        with engine.begin() as connection:
            result = connection.execute(sa.text(statement), values)
            return result.all() if result.returns_rows else None

    def phases(self):
        return dict(self.sql("SELECT name, phase FROM jobs"))

    def wait_for_phases(self, **wanted):
        self.until(lambda: wanted.items() <= self.phases().items(), wanted)

    def rewind(self, name, phase, **attempt):
        """Put a job that builds in a phase that lasts only a moment, as the release writes it."""
        ((text,),) = self.sql("SELECT progress FROM jobs WHERE name = :name", name=name)
        progress = json.loads(text)
        progress["attempt"].update(attempt)
        change = "UPDATE jobs SET phase = :phase, progress = :progress WHERE name = :name"
        self.sql(change, phase=phase, progress=json.dumps(progress), name=name)

    def fill_the_old_queue(self):
        """The id of a job in each phase, which is its name too."""
        start = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(days=7)
        self.old(f"reservation create later --flavor gpu.h100.x1 --start {start:%FT%T} --for 1h")
        ids = {
            "ended": self.old_job("ended", "--gpus 1 --time-limit 1s"),
            "cancelled": self.old_job("cancelled", "--gpus 1 --time-limit 1h --wait"),
        }
        self.old("job cancel cancelled")
        self.wait_for_phases(ended="ended", cancelled="cancelled")
        large = "--gpus 8 --count 2 --time-limit 1d"
        ids["preempted"] = self.old_job("preempted", f"{large} --preemptible --wait")
        ids["running"] = self.old_job("running", "--gpus 4 --time-limit 3h --wait", base.BOB)
        ids["stopping"] = self.old_job("stopping", "--gpus 4 --time-limit 2h --wait", base.BOB)
        ids["waiting"] = self.old_job("waiting", f"{large} --priority low")
        ids["failed"] = self.old_job("failed", f"{large} --wait-for-capacity 1s")
        self.wait_for_phases(preempted="preempted", failed="failed")

        # Without nova-conductor, no build and no shelve gets any further.
        self.process_of("nova-conductor").suspend()
        for name in ("asking", "building", "undoing"):
            ids[name] = self.old_job(name, "--gpus 1 --time-limit 1h", base.BOB)
        self.old("job cancel stopping", base.BOB)
        starting = dict.fromkeys(("asking", "building", "undoing"), "building")
        self.wait_for_phases(stopping="stopping", **starting)
        self.sandbox.stop(sandbox_cloud.QUEUE)
        self.rewind("asking", "asking", answered=0)
        self.rewind("undoing", "undoing", setback="cloud")
        self.assertEqual({phase.value: phase.value for phase in records.Phase}, self.phases())
        return ids

    def test_jobs_in_every_phase_go_on(self):
        ids = self.fill_the_old_queue()
        servers = self.all_servers()
        ledger = self.sql("SELECT * FROM ledger WHERE ended IS NOT NULL ORDER BY id")
        self.process_of("nova-conductor").resume()
        self.until(lambda: "BUILD" not in self.statuses(servers), "the builds")
        for name in ("nova-scheduler", "nova-api", sandbox_cloud.QUEUE):
            releases.upgrade(self.sandbox, name)

        for name in ("asking", "building", "running", "undoing"):
            (server,) = self.job(ids[name], state="running").servers
            self.assertEqual(name != "undoing", server in servers, name)
            self.assertOnOneGroup(server)
        for name in ("ended", "failed", "cancelled", "waiting", "preempted"):
            self.tidied(ids[name], name)
        left = self.tidied(ids["stopping"], "cancelled").servers
        left += self.job(ids["undoing"], cleanup=None).kept_servers
        self.assertEqual([SHELVED] * 2, self.statuses(left))
        self.assertEqual(["booked"], [r["state"] for r in self.old("reservation list")])
        now = self.sql("SELECT * FROM ledger WHERE ended IS NOT NULL ORDER BY id")
        self.assertEqual(ledger, [row for row in now if row in ledger])

        resumed = self.cli("job resume ended --time-limit 10m --wait", base.ALICE).rows
        self.assertEqual({}, self.server(resumed["servers"][0]).metadata)
        self.cli("reservation delete later", base.ALICE)
        for name in ("ended", "asking", "building", "running", "undoing", "waiting"):
            self.queue.cancel(ids[name])
        self.assertEqual(2, len(self.job(ids["preempted"], state="running").servers))
        self.assertLessEqual(set(servers), set(self.all_servers()))


class TestOnSqlite(Upgrading, base.SandboxTestCase):
    pass


class TestOnMariaDb(Upgrading, base.SandboxTestCase):
    flags = ("--production",)

    @classmethod
    def start_sandbox(cls, wanted):
        try:
            backends.check_installed()
        except exceptions.Error as error:
            raise cls.skipException(str(error)) from error
        return super().start_sandbox(wanted)
