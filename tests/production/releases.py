"""A sandbox whose services run an earlier release's code, until they are upgraded one by one."""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

from nvlink_sched.sandbox import services
from nvlink_sched.sandbox.cloud import Sandbox
from tests.sandbox import base


def start_sandbox(test_class, commit, *flags):
    """The release's own sandbox, and the environment in which commands are the release's too."""
    if not (shutil.which("uv") and (base.ROOT / ".git").exists()):
        raise test_class.skipException("needs uv and a git checkout")
    scratch = pathlib.Path(tempfile.mkdtemp(prefix="nvlink-test-"))
    test_class.addClassCleanup(shutil.rmtree, scratch)
    release = {"PYTHONPATH": os.fspath(scratch / "release")}
    sandbox = Sandbox(scratch / "sandbox")
    test_class.addClassCleanup(sandbox.down)
    install = ["uv", "pip", "install", "--python", sys.executable, "--no-deps", "--target"]
    for command in (
        [*install, "release", f"git+{base.ROOT.as_uri()}@{commit}"],
        [base.program("nvlink-sched"), "sandbox", "up", "--dir", "sandbox", *flags],
    ):
        env = base.environment(**release)
        subprocess.run(command, cwd=scratch, env=env, check=True, stdout=subprocess.DEVNULL)
    return sandbox, release


def upgrade(sandbox, name):
    """Restart a service on this checkout's code."""
    sandbox.stop(name)
    sandbox.run_program(name, [sys.executable, "-m", services.__name__, name], {"PYTHONPATH": ""})
