"""Time the installed libvirt hook, as libvirt runs it: ``python benchmarks/fabric_hook.py``."""

from __future__ import annotations

import argparse
import collections
import os
import pathlib
import resource
import statistics
import subprocess
import tempfile
import time

from nvlink_sched.sandbox import fmpm_host
from nvlink_sched.topology import examples

GUESTS = {"no devices": (), "a NIC, no GPU": ("41",), "two GPUs, simulated fmpm": ("18", "3a")}
START, STOP = ("prepare", "start", "started"), ("stopped", "release")


def domain(buses: tuple[str, ...]) -> str:
    devices = "".join(
        f"<hostdev type='pci'><source><address bus='0x{bus}'/></source></hostdev>" for bus in buses
    )
    # Nova's domains are about this long.
    padding = "<controller type='pci' model='pcie-root-port'/>\n" * 200
    return f"<domain><name>g</name><uuid>f00d</uuid><devices>{padding}{devices}</devices></domain>"


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(home: pathlib.Path, xml: str, runs: int) -> dict[str, list[tuple[float, float]]]:
    """Wall and CPU seconds of each call, by operation."""
    samples = collections.defaultdict(list)
    listed = home / "guests" / "g.xml"
    for operation in (*START, *STOP) * runs:
        if operation == "started":
            listed.write_text(xml)
        elif operation == "stopped":
            listed.unlink()
        wall, cpu = time.perf_counter(), cpu_seconds()
        subprocess.run([home / "hook", "g", operation, "-", "-"], input=xml.encode(), check=True)
        samples[operation].append((time.perf_counter() - wall, cpu_seconds() - cpu))
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=21)
    runs = parser.parse_args().runs
    print(f"Median wall / CPU milliseconds of {runs} calls\n")
    print("| Guest |", " | ".join((*START, *STOP)), "|\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        fmpm_host.hook(scratch, examples.hgx().kinds[0], "host")
        for name, buses in GUESTS.items():
            samples = measure(fmpm_host.folder(scratch, "host"), domain(buses), runs)
            cells = (
                " / ".join(f"{statistics.median(column) * 1000:.0f}" for column in zip(*each))
                for each in samples.values()
            )
            print(f"| {name} |", " | ".join(cells), "|")
    print(f"\nLoad average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
