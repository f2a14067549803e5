"""Masakari's recovery and CloudKitty's rating, each in a process of its own."""

import datetime
import importlib.util
import json
import shutil
import subprocess
import sys
import time

import yaml

from nvlink_sched.sandbox import configs
from tests.sandbox import base


class Neighbours:
    def run_neighbour(self, name, *arguments):
        command = [
            sys.executable,
            "-m",
            f"tests.sandbox.maintaining.run_{name}",
            *map(str, arguments),
        ]
        done = subprocess.run(
            command, cwd=base.ROOT, env=base.environment(), capture_output=True, text=True
        )
        self.assertEqual(0, done.returncode, done.stderr[-3000:])
        return done.stdout

    def needs(self, module):
        if not importlib.util.find_spec(module):
            self.skipTest(f"The {module} extra is not installed.")

    def test_masakaris_evacuations_keep_each_server_on_one_group(self):
        self.needs("masakari")
        servers = self.fill("gpu-01", 4, 2, 2)
        # Plain Nova would take the first free GPUs, which are no group here.
        self.fill("gpu-02", 1), self.fill("gpu-03", 1)
        self.power_off("gpu-01")
        self.force_down("gpu-01")
        (service,) = self.admin.compute.services(host="gpu-01", binary="nova-compute")
        self.addCleanup(self.admin.compute.update_service, service, status="enabled")
        login = json.dumps(configs.login(self.sandbox.state, "service"))
        self.run_neighbour("masakari", self.folder, login, "gpu-01")
        for server, size in zip(servers, (4, 2, 2)):
            self.assertNotEqual("gpu-01", self.guest(self.wait(server)).host)
            self.assertOnOneGroup(server, size)
        self.assertEqual([], self.cli("audit").rows)

    def start(self, *command):
        clouds = str(self.sandbox.layout.clouds_yaml)
        env = base.environment(OS_CLIENT_CONFIG_FILE=clouds, OS_CLOUD=base.ADMIN)
        process = subprocess.Popen(command, env=env, cwd=self.folder, stderr=subprocess.DEVNULL)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)

    def test_cloudkitty_rates_the_metrics(self):
        self.needs("cloudkitty")
        if not shutil.which("prometheus"):
            self.skipTest("prometheus is not installed")
        self.boot("gpu.h100.x2", base.BOB)
        (server,) = self.run_job("train", "--gpus 4").servers
        exporter, prometheus = (f"127.0.0.1:{self.sandbox.reserve_port()}" for _ in range(2))
        scrape = {"job_name": "gpus", "static_configs": [{"targets": [exporter]}]}
        settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}
        (self.folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
        self.start(base.program("nvlink-sched"), "metrics", "--serve", exporter, "--interval", "1")
        self.start(
            "prometheus", "--config.file=prometheus.yml", f"--web.listen-address={prometheus}"
        )
        time.sleep(55)

        end = datetime.datetime.now(datetime.timezone.utc).replace(microsecond=0)
        period = (end - datetime.timedelta(seconds=40)).isoformat(), end.isoformat()
        project = self.connections[base.ALICE].current_project_id
        said = self.run_neighbour("cloudkitty", self.folder, prometheus, project, *period)
        (point,) = json.loads(said)
        self.assertEqual((server, "h100"), (point["server"], point["model"]))
        # The quantity is that of an hour like these 40 seconds.
        self.assertAlmostEqual(4, point["quantity"], delta=1)
        self.assertAlmostEqual(2.5 * point["quantity"], point["price"], places=3)
