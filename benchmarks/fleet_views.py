"""Time the read of a real cloud, and every view of a large snapshot.

    python -m benchmarks.fleet_views [--only views|read]

Each figure is a whole command, from the start of Python to its exit. The cloud is a sandbox
whose one host, with three servers on seven of its GPUs, is copied row by row in the databases.
"""

import argparse
import os
import pathlib
import resource
import statistics
import subprocess
import tempfile
import time

from benchmarks import cloning, sandboxes
from nvlink_sched.fleet import snapshot_file
from tests.unit.fleet import fleets

VIEWS = (
    "capacity",
    "capacity --by host",
    "capacity --by model",
    "host list",
    "host show gpu-0001",
    "explain gpu.h100.x8",
    "explain job-1",
    "audit",
    "metrics",
    "report --html",
    "host drain gpu-0001",
    "defrag --for gpu.h100.x8",
)


def run(words, env=None):
    """Wall and CPU seconds."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    done = subprocess.run([sandboxes.PROGRAM, *words], env=env, capture_output=True, text=True)
    wall, after = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode not in (0, 1):
        raise SystemExit(f"{' '.join(map(str, words))}: {done.stderr}")
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def report(label, runs):
    walls, cpus = zip(*runs)
    spread = f"{min(walls):.2f} to {max(walls):.2f}"
    wall, cpu = statistics.median(walls), statistics.median(cpus)
    print(f"{label:44} wall {wall:5.2f} s ({spread})  CPU {cpu:5.2f} s", flush=True)


def time_views(folder, hosts, repeats):
    path = folder / "fleet.json"
    snapshot = fleets.large(hosts)
    path.write_text(snapshot_file.dump(snapshot))
    print(f"Views of {hosts} hosts and {len(snapshot.servers)} servers:")
    for view in VIEWS:
        report(view, [run([*view.split(), "--snapshot", path]) for _ in range(repeats)])


def time_read(folder, hosts, repeats):
    with sandboxes.of_one_host() as sandbox:
        for gpus in (1, 2, 4):
            sandboxes.boot(sandbox.connect(), gpus)
        cloning.clone(sandbox, "hgx-1", hosts - 1)

        path, env = folder / "read.json", sandboxes.environment(sandbox)
        before = sandboxes.cpu_seconds(sandbox)
        runs = [run(["snapshot", "save", path], env) for _ in range(repeats)]
        spent = (sandboxes.cpu_seconds(sandbox) - before).most_common(3)
    read = snapshot_file.load(path)
    seen = (len(read.gpu_hosts), len(read.servers), len(read.consumers))
    if seen != (hosts, 3 * hosts, 3 * hosts):
        raise SystemExit(f"The read saw {seen} hosts, servers and allocations.")
    print("Read of Nova, Placement and Keystone on this machine (CPU is the client's):")
    report(f"snapshot save, {hosts} hosts, {3 * hosts} servers", runs)
    print("CPU of the services:", ", ".join(f"{n} {cpu / repeats:.2f} s" for n, cpu in spent))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("views", "read"))
    parser.add_argument("--view-hosts", type=int, default=1000)
    parser.add_argument("--read-hosts", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "read":
            time_views(pathlib.Path(folder), args.view_hosts, args.repeats)
        if args.only != "views":
            time_read(pathlib.Path(folder), args.read_hosts, args.repeats)
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
