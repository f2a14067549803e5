import pathlib

import fixtures
import testtools
from alembic import autogenerate, migration

from nvlink_sched import exceptions
from nvlink_sched.fleet.server_history import Action, ServerHistory
from nvlink_sched.queue import conf, schema
from nvlink_sched.queue.api import job_view
from nvlink_sched.queue.engine import recording
from nvlink_sched.queue.store import activity, ledger, records, rows, tables
from nvlink_sched.queue.store.database import Database, NotTheDecider
from tests import samples
from tests.unit.fleet import fleets

VERSION_1 = pathlib.Path(__file__).with_name("version1.sql")


class Case(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        text = f"[database]\nconnection = sqlite:///{self.folder}/queue.sqlite\n"
        (self.folder / "queue.conf").write_text(text)
        self.database = Database(conf.load(["--config-file", str(self.folder / "queue.conf")]))
        self.addCleanup(self.database.close)


class Versions(Case):
    def test_the_migrations_make_the_tables(self):
        error = self.assertRaises(exceptions.Error, self.database.check_version)
        self.assertIn("--sync-db", str(error))
        self.database.upgrade()
        self.database.upgrade()
        self.database.check_version()
        with self.database.reading() as connection:
            found = migration.MigrationContext.configure(connection)
            self.assertEqual([], autogenerate.compare_metadata(found, tables.METADATA))

    def load(self, path, *more):
        with self.database.reading() as connection:
            connection.connection.executescript(";".join([path.read_text(), *more]))

    def dump(self):
        with self.database.reading() as connection:
            return {
                name: [dict(row) for row in connection.exec_driver_sql(query).mappings()]
                for name in ("queue", "jobs", "reservations", "ledger")
                for query in [f"SELECT * FROM {name} ORDER BY id"]
            }

    def test_the_released_database_opens_whole(self):
        self.load(samples.path("../released/queue-v1.sql"))
        before = self.dump()
        self.database.upgrade()
        after = self.dump()
        for job in after["jobs"]:
            self.assertEqual(
                (bool(job["trust_id"]), None), (job.pop("is_open"), job.pop("resume_trust_id"))
            )
            self.assertEqual((False, None), (job.pop("is_held"), job.pop("given_priority")))
            self.assertEqual((None, None), (job.pop("array_id"), job.pop("array_name")))
        self.assertEqual(before, after)
        settings = conf.load([]).queue
        with self.database.reading() as connection:
            last_cycle, jobs = rows.last_cycle(connection), rows.JOBS.find(connection)
            self.assertEqual(6, sum(each.started for each in rows.job_totals(connection)))
            self.assertEqual(1, len(rows.RESERVATIONS.find(connection, rows.RESERVATION_IS_WANTED)))
        shown = {job.name: job_view.of(job, last_cycle, settings) for job in jobs}
        self.assertEqual("Its time is up. Its servers are shelved.", shown["ended"].message)
        self.assertEqual([job.phase.value for job in jobs], [job.state for job in shown.values()])

    def test_a_job_that_was_stopping_gets_its_cleanups(self):
        self.load(VERSION_1, "UPDATE jobs SET phase = 'stopping' WHERE phase = 'running'")
        self.database.upgrade()
        with self.database.reading() as connection:
            stopping, waiting = rows.JOBS.find(connection)
        self.assertEqual((1, {}), (len(stopping.progress.servers), waiting.progress.cleanups))
        self.assertEqual(stopping.progress.servers, list(stopping.progress.cleanups))

    def test_version_1_keeps_opening(self):
        self.load(VERSION_1)
        self.database.upgrade()
        with self.database.reading() as connection:
            running, waiting = rows.JOBS.find(connection)
            (booking,) = rows.RESERVATIONS.find(connection)
            (use,) = ledger.totals(connection, 0, ledger.span(connection)[1], "project", None)
            self.assertEqual("gpus", rows.last_cycle(connection).outlooks[waiting.id].reason)
            self.assertEqual("second", rows.create_body(connection, waiting.id)["server"]["name"])
        self.assertEqual((records.Phase.RUNNING, 3600), (running.phase, running.time_left_s))
        self.assertEqual(
            ("gpu.h100.x8", 2), (waiting.terms.ask.flavors[0].name, waiting.terms.ask.count)
        )
        self.assertEqual([8], [len(ids) for ids in booking.devices.values()])
        self.assertEqual(("h100", 8), (use.model, use.gpus_now))

    def test_version_2_keeps_its_booking_allowances_and_its_last_decision(self):
        self.load(VERSION_1)
        self.database.upgrade("2")
        with self.database.writing() as connection:
            connection.exec_driver_sql(
                "INSERT INTO booking_allowances VALUES ('p', 'h100', 8), ('p', 'a100', 4), "
                "('q', 'h100', 2)"
            )
            connection.exec_driver_sql("""UPDATE queue SET bulletin = '{"open_holds_since": 1}'""")
        self.database.upgrade()
        with self.database.reading() as connection:
            found = {key: own.booking_allowance for key, own in rows.grants(connection).items()}
            self.assertEqual({"p": {"h100": 8, "a100": 4}, "q": {"h100": 2}}, found)
            self.assertEqual(records.LastCycle(), rows.last_cycle(connection))
            self.assertEqual(2, len(rows.JOBS.find(connection)))

    def test_version_3_keeps_its_jobs_and_lets_them_share_a_trust(self):
        self.load(VERSION_1)
        self.database.upgrade("3")
        before = self.dump()
        self.database.upgrade()
        added = {"array_id": None, "array_name": None}
        self.assertEqual({**before, "jobs": [{**j, **added} for j in before["jobs"]]}, self.dump())
        with self.database.writing() as connection:
            connection.exec_driver_sql("UPDATE jobs SET trust_id = 'shared'")
            self.assertEqual(2, rows.JOBS.count(connection, rows.JOBS.c.trust_id == "shared"))


class Lease(Case):
    def test_one_copy_decides(self):
        database = self.database
        database.upgrade()
        self.assertTrue(database.take_lease("stalled", -1))
        self.assertTrue(database.take_lease("second", 60))
        self.assertFalse(database.take_lease("stalled", 60))
        with testtools.ExpectedException(NotTheDecider), database.writing("stalled"):
            pass
        database.give_up_lease("stalled")
        self.assertFalse(database.take_lease("third", 60))
        database.give_up_lease("second")
        self.assertTrue(database.take_lease("third", 60))

    def test_the_decider_keeps_a_wish_that_it_has_not_seen(self):
        self.database.upgrade()
        terms = records.Terms(records.Ask([fleets.flavor(1)], 1), "hint")
        job = records.JobRecord("j", "'; --", "p", "u", "t", 1.5, 1, terms, records.Progress())
        with self.database.writing() as connection:
            rows.JOBS.add(connection, job)
            rows.JOBS.change(connection, job.id, wants_cancel=True)
            job.phase = records.Phase.RUNNING
            rows.JOBS.save(connection, job)
            job.wants_cancel = True
            self.assertEqual(job, rows.JOBS.get(connection, "j"))


class Ledger(Case):
    """A server has 1 GPU from hour 1 and 4 from hour 3, is shelved from 5 to 7, and goes at 8."""

    HOURS = 2 * 1 + 2 * 4 + 1 * 4

    def life(self, hour):
        def at(hours):
            return schema.time_of(3600 * hours)

        events = ((3, "resize"), (5, "shelve"), (7, "unshelve"))
        actions = [Action(at(when), name) for when, name in events if when <= hour]
        started = max([at(1), *(each.at for each in actions if each.name != "shelve")])
        deleted = at(8) if hour >= 8 else None
        life = ServerHistory(
            "s", "p", fleets.flavor(1), at(1), started, deleted, actions, "name", "u"
        )
        return life, {"h100": 4 if hour >= 3 else 1}

    def record(self, *hours):
        self.database.upgrade()
        closed = {}
        with self.database.writing() as connection:
            for start, end in zip((0, *hours), hours):
                before = ledger.open_entries(connection).get("s", [])
                period = (3600 * start, 3600 * end)
                life, gpus = self.life(end)
                now = gpus if end < 5 or 7 <= end < 8 else {}
                had = {each.model: each.gpus for each in before}
                entries = list(recording.entries(life, gpus, had, now, *period))
                ledger.extend(connection, *period, {"s": entries})
                for until in (*closed, end):
                    (use,) = ledger.totals(connection, 0, 3600 * until, "server", "p")
                    self.assertEqual(closed.setdefault(until, use.gpu_hours), use.gpu_hours)
        return closed

    def test_a_slice_counts_towards_fair_share_as_its_part_of_a_gpu(self):
        self.database.upgrade()
        models = {"whole": "h100", "part": "h100-1g-10gb"}
        entries = {
            key: [ledger.LedgerEntry(key, "", key, "u", models[key], 1, 0)] for key in models
        }
        with self.database.writing() as connection:
            ledger.extend(connection, 0, 700, entries)
            used = ledger.gpu_seconds(connection, 0, 700, (), {"h100-1g-10gb": 7})
        self.assertEqual({"whole": 700, "part": 100}, used)

    def test_a_server_is_billed_for_as_long_as_placement_has_its_gpus(self):
        """Nova notes a shelve at once, and frees the GPUs only after the upload."""
        life, gpus = self.life(5)
        (entry,) = recording.entries(life, gpus, gpus, gpus, 3600 * 4, 3600 * 6)
        self.assertEqual((3600 * 4, None), (entry.began, entry.ended))
        self.assertEqual([], list(recording.entries(life, gpus, gpus, {}, 3600 * 6, 3600 * 7)))

    def test_every_hour(self):
        self.assertEqual([1, 2, 6, 10, 10, 10, 14, 14], list(self.record(*range(2, 10)).values()))

    def test_after_a_long_time_down(self):
        self.assertEqual({2: 1, 9: self.HOURS}, self.record(2, 9))


class Activity(Case):
    def write(self, hour, present):
        """An hour in which each server that is present has one idle GPU."""
        added = {activity.Account(key, "h100", "j", "p"): {"idle": 3600} for key in present}
        reports = [schema.ServerActivity(key, "p", [], None) for key in present]
        with self.database.writing() as connection:
            activity.add(connection, 3600 * hour, 3600 * (hour + 1), added)
            activity.set_reports(connection, reports, added)
            found = activity.of_present_servers(connection)
        return {each.server_id: each.gpu_hours["idle"] for each in found}

    def test_totals_run_on_without_a_sum_of_history(self):
        self.database.upgrade()
        with self.database.writing() as connection:
            entries = {key: [ledger.LedgerEntry(key, "", "p", "u", "h100", 1, 0)] for key in "ab"}
            ledger.extend(connection, 0, 1, entries)
        self.assertEqual({"a": 1, "b": 1}, self.write(0, "ab"))
        self.assertEqual({"a": 2}, self.write(1, "a"))
        with self.database.writing() as connection:
            by_hour = activity.of_job_by_hour(connection, "j")
            connection.exec_driver_sql("DELETE FROM activity WHERE server_id = 'a'")
        self.assertEqual([2, 1], [each.gpu_hours["idle"] for each in by_hour])
        self.assertEqual({"a": 3, "b": 2}, self.write(2, "ab"))

        # A report that was stored without totals gets them from its history.
        with self.database.writing() as connection:
            old = '{"server_id": "b", "project_id": "p", "gpus": [], "idle_s": null}'
            connection.execute(tables.server_reports.update().values(report=old))
        self.assertEqual({"b": 3}, self.write(3, "b"))
