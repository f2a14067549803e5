"""Report what the guest's GPUs do, as nvidia-smi tells it."""

# ruff: noqa: FA100
import math
import subprocess
import time
from pathlib import Path
from typing import Dict, List, Optional

from nvlink_sched.queue.guest import frames

_FIELDS = {
    "utilization": "utilization.gpu",
    "memory_mib": "memory.used",
    "power_w": "power.draw",
    "celsius": "temperature.gpu",
    "errors": "ecc.errors.uncorrected.volatile.total",
}
QUERY = ["--query-gpu=" + ",".join(_FIELDS.values()), "--format=csv,noheader,nounits"]
BUSY_PERCENT = 5
"""A GPU is active while its utilisation is at least this."""
SAMPLE_S, SAMPLES_IN_A_REPORT = 5, 6

Sample = List[Dict[str, Optional[float]]]
"""The fields of each GPU. A value that the GPU does not give is None."""


def parse(output: str) -> Sample:
    rows = [line.split(",") for line in output.splitlines()]
    return [dict(zip(_FIELDS, map(_number, row))) for row in rows if len(row) == len(_FIELDS)]


def _number(text: str) -> Optional[float]:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _sample() -> Sample:
    try:
        output = subprocess.check_output(["nvidia-smi", *QUERY], timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return parse(output.decode(errors="replace"))


def is_idle(sample: Sample) -> bool:
    """A GPU of which nothing is known is not idle."""
    known = [gpu["utilization"] for gpu in sample]
    return bool(known) and all(each is not None and each < BUSY_PERCENT for each in known)


def summary(samples: List[Sample]) -> Sample:
    """Each GPU's last values, its mean utilisation, and the share of samples that found it busy."""
    gpus = [dict(gpu) for gpu in samples[-1]]
    for index, gpu in enumerate(gpus):
        values = [each[index]["utilization"] for each in samples if len(each) == len(gpus)]
        known = [value for value in values if value is not None]
        if known:
            gpu["utilization"] = round(sum(known) / len(known))
            gpu["active"] = round(sum(value >= BUSY_PERCENT for value in known) / len(known), 2)
    return gpus


def main() -> None:
    # Vendor data goes to every server, also to those without NVIDIA's GPUs.
    vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
    if not any(path.read_text().strip() == "0x10de" for path in vendors):
        return
    last_in_use, count = time.monotonic(), 1
    while True:
        samples = []
        for _ in range(count):
            time.sleep(SAMPLE_S)
            samples.append(_sample())
            if not is_idle(samples[-1]):
                last_in_use = time.monotonic()
        if samples[-1]:
            idle_s = round(time.monotonic() - last_in_use)
            frames.send(kind="activity", at=time.time(), idle_s=idle_s, gpus=summary(samples))
        count = SAMPLES_IN_A_REPORT
