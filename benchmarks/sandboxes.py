"""A sandbox with published flavors, for the benchmarks that need real services."""

import collections
import contextlib
import os
import pathlib
import subprocess
import sys
import tempfile
import time

import psutil

from nvlink_sched.sandbox import cloud, layout, options
from nvlink_sched.topology import examples

PROGRAM = pathlib.Path(sys.executable).with_name("nvlink-sched")
# The copies of a host have no heartbeat.
CONF = "[DEFAULT]\nservice_down_time = 86400\n[quota]\ninstances = -1\ncores = -1\nram = -1\n"


def environment(sandbox):
    env = {name: value for name, value in os.environ.items() if not name.startswith("OS_")}
    return {**env, "OS_CLIENT_CONFIG_FILE": str(sandbox.layout.clouds_yaml), "OS_CLOUD": "sandbox"}


@contextlib.contextmanager
def of_one_host(**parts):
    with tempfile.TemporaryDirectory() as folder:
        sandbox = cloud.Sandbox(pathlib.Path(folder) / "sandbox")
        try:
            sandbox.up(options.Options(examples.hgx(1), controller_conf=CONF, **parts))
            publish = [
                PROGRAM,
                "flavor",
                "publish",
                "--apply",
            ]
            subprocess.run(publish, env=environment(sandbox), check=True, capture_output=True)
            yield sandbox
        finally:
            sandbox.down()


def boot(admin, gpus):
    flavor = admin.compute.find_flavor(f"gpu.h100.x{gpus}").id
    image = admin.image.find_image(layout.IMAGE).id
    server = admin.compute.create_server(
        name="s", flavor_id=flavor, image_id=image, networks="none"
    )
    return admin.compute.wait_for_server(server, interval=0.5)


def cpu_seconds(sandbox):
    """By service, with its child processes."""
    found = collections.Counter()
    for service in (each for each in sandbox.services() if each.pid):
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(service.pid)
            family = (parent, *parent.children(recursive=True))
            found[service.name] = sum(sum(each.cpu_times()[:4]) for each in family)
    return found


def wait_until_idle(sandbox):
    before = 0
    while (now := cpu_seconds(sandbox).total()) - before > 0.5:
        before = now
        time.sleep(2)
