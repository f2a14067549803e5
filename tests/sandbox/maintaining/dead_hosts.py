"""A host dies under its servers."""

from tests.sandbox import base


class DeadHosts:
    def test_the_runbooks_dead_host(self):
        blockers = self.fill("gpu-02", 8) + self.fill("gpu-03", 8)
        small, large = (self.boot(f"gpu.h100.x{n}", base.BOB, name=f"x{n}") for n in (1, 4))
        job = self.run_job("train", "--gpus 2")
        self.delete(*blockers)
        # One group of four is left, which the small server must not break.
        self.fill("gpu-02", 4), self.fill("gpu-03", 4, 1)
        plan, evacuate, give_back = self.entry("A host has died")
        self.assertIn("is not down", self.cli("host evacuate gpu-01 --apply", exits=2).err)

        self.power_off("gpu-01")
        self.until(lambda: self.states()["gpu-01"] == "down", "Nova to miss the host")
        finding = self.cli("audit", exits=1).rows[0]
        self.assertEqual(
            ("host-down", "alpha, beta", "train", 7),
            (finding["kind"], finding["project"], finding["job"], len(finding["gpus"])),
        )
        self.assertIn('project="alpha",project_id', self.nvlink("metrics").stdout)
        self.assertIn("x4 (beta, bob) loses its root disk.", plan()[0].stderr)
        self.assertIn("Power it off", self.cli("host evacuate gpu-01 --apply", exits=2).err)

        evacuate()
        self.assertOnOneGroup(self.wait(large), 4)
        self.assertOnOneGroup(self.wait(small), 1)
        self.assertEqual(["gpu-02", "gpu-03"], [self.guest(each).host for each in (large, small)])
        self.assertNotIn("evacuate", self.actions(job.servers[0]))
        self.assertIn("is down", self.job(job.id, state="failed").message)

        self.power_on("gpu-01")
        self.job(job.id, cleanup=None)
        give_back()
