"""The project installs from a wheel and from a git URL, and works away from the checkout."""

import json
import pathlib
import shutil
import subprocess
import sys
import zipfile

import fixtures
import testtools

ROOT = pathlib.Path(__file__).parents[2]


class Install(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.uv = shutil.which("uv") or self.skipTest("needs uv")

    def call(self, *command, status=0):
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        self.assertEqual(status, done.returncode, done.stderr)
        return done.stdout + done.stderr

    def install(self, *requirements):
        self.call(self.uv, "venv", "--python", sys.executable, "env")
        self.call(self.uv, "pip", "install", "--python", "env", *requirements)

    def test_from_git_without_nova(self):
        if not (ROOT / ".git").exists():
            self.skipTest("needs a git checkout")
        self.install(f"git+{ROOT.as_uri()}")
        self.call("env/bin/python", "-c", "import nova", status=1)
        self.assertNotIn("Could not load", self.call("env/bin/nvlink-sched", "--help"))
        example = ROOT / "etc/topologies/sxm-4gpu.yaml"
        shown = self.call("env/bin/nvlink-sched", "topology", "show", example, "-f", "json")
        self.assertEqual([[0, 1, 2, 3]], [row["gpus"] for row in json.loads(shown)])
        for command in (["nvlink-sched", "demo"], ["nvlink-nova-compute"]):
            said = self.call(f"env/bin/{command[0]}", *command[1:], status=2)
            self.assertIn("install", said.lower())
            self.assertNotIn("Traceback", said)

    def test_the_wheel_beside_nova(self):
        self.call(self.uv, "build", "--out-dir", self.folder, ROOT)
        (wheel,) = self.folder.glob("*-py3-none-any.whl")
        packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
        source = (p for p in (ROOT / "nvlink_sched").rglob("*.*") if p.suffix != ".pyc")
        self.assertEqual({str(path.relative_to(ROOT)) for path in source}, packed)

        self.install(wheel, "nova")
        script = (
            "from nova import objects; objects.register_all(); from nvlink_sched import scheduler;"
            "print(*(c.__name__ for c in scheduler.all_filters() + scheduler.all_weighers()))"
        )
        self.assertIn("NVLinkFilter NVLinkWeigher", self.call("env/bin/python", "-c", script))
