"""Time a real guest's boot, and the calls by which it and the queue talk. It needs root.

python -m benchmarks.real_guests --runs 3
"""

from __future__ import annotations

import argparse
import http.client
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable

import psutil

from nvlink_sched.queue.guest import frames
from nvlink_sched.sandbox import layout
from nvlink_sched.sandbox.cloud import Sandbox
from nvlink_sched.sandbox.options import Options
from nvlink_sched.sandbox.real import namespaces, network


def boot(sandbox: Sandbox, flavor_id: str) -> tuple[Any, float]:
    """The server, and the time from its create call to the end of cloud-init."""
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
    return cloud.compute.get_server(server), time.monotonic() - began


def cost(sandbox: Sandbox, what: str, call: Callable[[], object], calls: int = 100) -> None:
    """Print the CPU time that one call takes in each service."""
    processes = {
        each.name: psutil.Process(each.pid) for each in sandbox.services() if each.state == "up"
    }

    def used() -> dict[str, float]:
        return {name: sum(each.cpu_times()[:2]) for name, each in processes.items()}

    call()
    before = used()
    for _ in range(calls):
        call()
    ms = {name: (after - before[name]) * 1000 / calls for name, after in used().items()}
    print(f"{what}:", ", ".join(f"{name} {ms[name]:.0f} ms" for name in ms if ms[name] >= 1))


def measure_calls(sandbox: Sandbox, server: Any) -> None:
    compute = sandbox.connect().compute
    log = sandbox.layout.host(server.compute_host) / "instances" / server.id / "console.log"
    with log.open("a") as stream:
        stream.write(frames.frame(kind="output", run=1, offset=0, text="x" * 768) * 200)
    cost(sandbox, "A full console log", lambda: compute.get_server_console_output(server))

    sandbox.configure(
        Options(real_guests=True, controller_conf="[api]\nmetadata_cache_expiration=0")
    )
    sandbox.restart("nova-metadata")
    # The metadata service knows a guest by its address, so the bridge takes that.
    address = server.addresses[layout.NETWORK][0]["addr"]

    def read_metadata() -> None:
        peer = http.client.HTTPConnection(*network.METADATA, source_address=(address, 0))
        peer.request("GET", "/openstack/latest/meta_data.json")
        assert server.id in peer.getresponse().read().decode()

    with namespaces.in_network(sandbox.layout.guest_network):
        subprocess.run(["ip", "address", "add", address, "dev", network.BRIDGE], check=True)
        cost(sandbox, "Metadata that is not cached", read_metadata)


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
            server = None
            for name in ("gpu.h100.x1", "gpu.h100.x8"):
                flavor, times = compute.find_flavor(name, ignore_missing=False), []
                for _ in range(runs):
                    if server:
                        compute.delete_server(server)
                        compute.wait_for_delete(server, interval=1)
                    server, took = boot(sandbox, flavor.id)
                    times.append(took)
                print(
                    f"{name}: median {statistics.median(times):.0f} s, longest {max(times):.0f} s"
                )
            measure_calls(sandbox, server)
        finally:
            sandbox.down()


if __name__ == "__main__":
    main()
