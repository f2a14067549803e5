"""What guests report of their GPUs, and what the queue makes of it."""

import time

from prometheus_client import parser

from nvlink_sched.queue.guest import frames
from tests.sandbox import base
from tests.sandbox.queueing.steps import SHELVED

BUSY = {
    "active": 1,
    "utilization": 97,
    "memory_mib": 7e4,
    "power_w": 650,
    "celsius": 71,
    "errors": 0,
}
IDLE = {**BUSY, "active": 0, "utilization": 0}
STATES = ("active", "idle", "stopped", "unknown")


class Activity:
    def report(self, server, *gpus, idle_s=0, age_s=0):
        line = frames.frame(kind="activity", at=time.time() - age_s, idle_s=idle_s, gpus=gpus)
        self.sandbox.set_console(self.guest(server).host, line, server)

    def metrics(self, name):
        families = parser.text_string_to_metric_families(self.nvlink("metrics").stdout)
        return [
            s for family in families for s in family.samples if s.name == f"nvlink_sched_{name}"
        ]

    def test_allocated_hours_are_divided_and_silence_is_unknown(self):
        job = self.run_job("half", "--gpus 2")
        direct = {
            name: self.boot("gpu.h100.x1", base.ALICE, name=name).id
            for name in ("silent", "stale", "off", "boaster")
        }
        self.report(job.servers[0], BUSY, IDLE)
        self.report(direct["stale"], IDLE, age_s=3600)
        self.report(direct["boaster"], *[BUSY] * 64)
        self.admin.compute.stop_server(direct["off"])

        def states():
            rows = self.cli("usage --by server", base.ALICE).rows
            for row in rows:
                self.assertAlmostEqual(row["gpu_hours"], sum(row[f"{s}_gpu_hours"] for s in STATES))
            return {
                row["server_name"]: {s for s in STATES[:3] if row[f"{s}_gpu_hours"]}
                for row in rows
                if row["gpus_now"]
            }

        wanted = {
            "half": {"active", "idle"},
            "silent": set(),
            "stale": set(),
            "off": {"stopped"},
            "boaster": {"active"},
        }
        self.until(lambda: states() == wanted, wanted)
        shown = self.cli("job show half -f value -c activity", base.ALICE).out
        self.assertIn("97%, 70000 MiB, 650 W, 71 C, 0 errors; 0%", shown)
        hours = self.job(job.id).gpu_hours
        self.assertEqual((True, hours["active"]), (hours["active"] > 0, hours["idle"]))

        temperatures = [
            sample.labels["server_id"] for sample in self.metrics("gpu_temperature_celsius")
        ]
        self.assertCountEqual([*job.servers * 2, direct["boaster"]], temperatures)
        silent = [
            s.labels
            for s in self.metrics("server_gpu_seconds_total")
            if s.value and s.labels["server_id"] == direct["silent"]
        ]
        self.assertEqual(
            [("unknown", "alpha", job.user_id)],
            [(s["state"], s["project"], s["user_id"]) for s in silent],
        )

    def test_an_error_shows_on_its_hosts_page_after_the_server_has_gone(self):
        server = self.boot("gpu.h100.x1", base.ALICE).id
        guest = self.guest(server)
        self.report(server, {**BUSY, "errors": 3})
        self.until(lambda: self.queue.activity().errors, "the error")
        self.delete(server)
        shown = self.cli(f"host show {guest.host}")
        self.assertRegex(
            shown.err, f"{server} has reported uncorrected errors \\(3\\).*{guest.addresses[0]}"
        )
        self.assertEqual({"free"}, {row["state"] for row in shown.rows})
        self.assertEqual(
            [(guest.host, 3)],
            [(s.labels["host"], s.value) for s in self.metrics("gpu_uncorrected_errors")],
        )

    def test_a_job_is_shelved_when_all_its_servers_stay_idle(self):
        job = self.run_job("desk", "--gpus 1 --count 2 --idle-limit 1h")
        bystander = self.boot("gpu.h100.x1", base.ALICE).id
        for server in (job.servers[0], bystander):
            self.report(server, IDLE, idle_s=9000)
        self.until(lambda: any(each.idle_s for each in self.job(job.id).activity), "the report")
        self.assertIsNone(self.job(job.id, state="running").stops_at)
        self.report(job.servers[1], IDLE, idle_s=3600)
        self.assertIn("idle for too long", self.tidied(job.id, "ended").message)
        self.assertEqual([SHELVED, SHELVED, "ACTIVE"], self.statuses([*job.servers, bystander]))

    def test_the_clouds_idle_limit_gives_direct_launches_notice_first(self):
        self.configure("idle_limit_seconds = 3600\nnotice_seconds = 10")
        idle, woken, locked, silent = (self.boot("gpu.h100.x1", base.ALICE).id for _ in range(4))
        self.admin.compute.lock_server(locked)
        for server in (idle, locked, woken):
            self.report(server, IDLE, idle_s=9000)
        notice = self.until(lambda: self.server(woken).metadata.get("nvlink_notice"), "the notice")
        self.assertRegex(notice, r"^idle \d{4}-")
        self.report(woken, BUSY)
        self.wait(idle, SHELVED)
        self.assertEqual(["ACTIVE"] * 3, self.statuses([woken, locked, silent]))
        self.assertEqual(
            [{}] * 4, [self.server(each).metadata for each in (idle, woken, locked, silent)]
        )
