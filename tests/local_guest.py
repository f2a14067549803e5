"""The queue's runner as a process of this machine, with a folder for its guest's disk."""

import base64
import contextlib
import email
import gzip
import json
import os
import re
import subprocess
import sys

import psutil

from nvlink_sched.files import atomic


def runner_files(user_data):
    """What the boothook for the runner would write into the guest, by file name."""
    for part in email.message_from_bytes(gzip.decompress(user_data)).walk():
        if (
            part.get_content_type() == "text/cloud-boothook"
            and "nvlink-runner" in part.get_payload()
        ):
            found = re.findall(r'echo (\S+) \| base64 -d > "\$folder/(\S+)"', part.get_payload())
            return {name: base64.b64decode(data) for data, name in found}
    return {}


class LocalGuest:
    """One boot. ``disk`` may be an earlier boot's."""

    def __init__(self, disk, console, user_data, python=sys.executable):
        self.disk = disk
        for folder in ("dev", "root", "var/log"):
            (disk / folder).mkdir(parents=True, exist_ok=True)
        for name, data in runner_files(user_data).items():
            (disk / name).write_bytes(data)
        console.write_text("")
        (disk / "dev/ttyS0").unlink(missing_ok=True)
        (disk / "dev/ttyS0").symlink_to(console)
        (disk / "metadata").unlink(missing_ok=True)
        settings = {
            "NVLINK_GUEST_ROOT": str(disk),
            "NVLINK_GUEST_METADATA": (disk / "metadata").as_uri(),
        }
        self.process = subprocess.Popen(
            [python, "-I", disk / "guest.zip", disk / "work.json"],
            env={"PATH": os.defpath, **settings},
        )

    def set_metadata(self, metadata):
        atomic.write(self.disk / "metadata", json.dumps({"meta": metadata}))

    def power_off(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            runner = psutil.Process(self.process.pid)
            for each in [runner, *runner.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        self.process.wait()
