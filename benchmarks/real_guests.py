"""Time a real guest from its create call to the end of cloud-init. It needs root.

python -m benchmarks.real_guests --runs 3
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nvlink_sched.sandbox import layout
from nvlink_sched.sandbox.cloud import Sandbox
from nvlink_sched.sandbox.options import Options


def boot_s(sandbox: Sandbox, flavor_id: str) -> float:
    cloud = sandbox.connect()
    image = cloud.image.find_image(layout.IMAGE, ignore_missing=False)
    began = time.monotonic()
    server = cloud.compute.create_server(
        name="timed", flavor_id=flavor_id, image_id=image.id, networks="auto"
    )
    cloud.compute.wait_for_server(server, interval=1)
    for _ in range(600):
        if " finished at " in cloud.compute.get_server_console_output(server)["output"]:
            break
        time.sleep(1)
    else:
        raise SystemExit("cloud-init did not end.")
    took = time.monotonic() - began
    cloud.compute.delete_server(server)
    cloud.compute.wait_for_delete(server, interval=1)
    return took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        sandbox = Sandbox(f"{folder}/sandbox")
        sandbox.up(Options(real_guests=True), note=print)
        try:
            compute = sandbox.connect().compute
            login = {
                "OS_CLIENT_CONFIG_FILE": str(sandbox.layout.clouds_yaml),
                "OS_CLOUD": "sandbox",
            }
            tool = Path(sys.executable).with_name("nvlink-sched")
            subprocess.run(
                [tool, "flavor", "publish", "--apply"], env=login, check=True, capture_output=True
            )
            for name in ("gpu.h100.x1", "gpu.h100.x2", "gpu.h100.x8"):
                flavor = compute.find_flavor(name, ignore_missing=False)
                times = [boot_s(sandbox, flavor.id) for _ in range(runs)]
                print(
                    f"{name}: median {statistics.median(times):.0f} s, longest {max(times):.0f} s"
                )
        finally:
            sandbox.down()


if __name__ == "__main__":
    main()
