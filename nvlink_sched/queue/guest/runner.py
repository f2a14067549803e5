"""Run a job's command in one of its guests: ``runner WORK_FILE``.

The queue gives all ranks a new run in their metadata once each has reported that it is ready. The
disk remembers the last run, so no reboot or unshelve runs a command that the queue did not ask for.
The guest stays on when the command has ended, since Nova has no console log of a stopped guest.
"""

# ruff: noqa: FA100
import calendar
import contextlib
import http.client
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Dict, Optional
from urllib import request

from nvlink_sched.queue.guest import frames
from nvlink_sched.queue.guest.output import Output

Metadata = Dict[str, str]

METADATA_URL = os.environ.get(
    "NVLINK_GUEST_METADATA", "http://169.254.169.254/openstack/latest/meta_data.json"
)
COULD_NOT_START = 125
INTERRUPTED = 128 + signal.SIGTERM
"""The status of a command whose guest was shut down or restarted under it."""

_HOME = Path(frames.ROOT + "/root")
_LOG = Path(frames.ROOT + "/var/log/nvlink-job.log")
_STATE = Path(frames.ROOT + "/var/lib/nvlink-job")
_LEADER_PORT = "29500"
_NOVAS_CACHE_S = 15
_REPEAT_S = 30
"""A state is reported again and again, since the console keeps only its last lines."""


def read_metadata() -> Optional[Metadata]:
    opener = request.build_opener(request.ProxyHandler({}))
    try:
        with opener.open(METADATA_URL, timeout=10) as answer:
            return dict(json.loads(answer.read().decode()).get("meta") or {})
    except (OSError, ValueError, http.client.HTTPException):
        return None


def seconds_to_save(notice_s: float) -> float:
    """What is left of a notice once every rank has read it. Only then do they get the signal."""
    return max(notice_s / 4, notice_s * 3 / 4 - _NOVAS_CACHE_S)


def environment(metadata: Metadata, hostfile: Path) -> Dict[str, str]:
    """What a rank is told. It also writes the host file."""
    size, rank = metadata["nvlink_size"], metadata["nvlink_rank"]
    lists = (metadata.get(f"nvlink_hosts_{number}", "") for number in range(int(size)))
    addresses = " ".join(lists).split()[: int(size)]
    hostfile.write_text("".join(f"{address}\n" for address in addresses))
    index = metadata.get("nvlink_array_index")
    return {
        "NVLINK_JOB": metadata["nvlink_job"],
        "NVLINK_RANK": rank,
        "NVLINK_SIZE": size,
        "NVLINK_LEADER": addresses[0],
        "NVLINK_HOSTFILE": str(hostfile),
        "NVLINK_RESTARTS": str(int(metadata["nvlink_run"]) - 1),
        **({"NVLINK_ARRAY_INDEX": index} if index else {}),
        "PET_NNODES": size,
        "PET_NODE_RANK": rank,
        "PET_NPROC_PER_NODE": metadata["nvlink_gpus"],
        "PET_MASTER_ADDR": addresses[0],
        "PET_MASTER_PORT": _LEADER_PORT,
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": f"{seconds_to_save(_notice_s(metadata)):.0f}",
        "PYTHONUNBUFFERED": "1",
        **_interface_for_gloo(addresses[int(rank)]),
    }


def _interface_for_gloo(address: str) -> Dict[str, str]:
    """Gloo would look the host's name up, which on most cloud images gives a loopback address."""
    try:
        words = subprocess.check_output(
            ["ip", "-oneline", "address", "show", "to", address]
        ).split()
    except (OSError, subprocess.SubprocessError):
        return {}
    return {"GLOO_SOCKET_IFNAME": words[1].decode()} if words else {}


def _notice_s(metadata: Metadata) -> float:
    return float(metadata["nvlink_notice_seconds"])


def mount(volume: Dict[str, Any]) -> None:
    """Mount a volume's file system. Nothing here ever formats one."""
    if os.path.ismount(volume["path"]):
        return
    # A virtio disk's serial number has room for 20 characters of the volume's id.
    links = sorted(Path(frames.ROOT + "/dev/disk/by-id").glob(f"*{volume['id'][:20]}*"))
    found = [link for link in links if link.name.endswith("-part1")] or links
    if not found:
        raise OSError(f"No disk is the volume {volume['id']}.")
    os.makedirs(volume["path"], exist_ok=True)
    if volume["read_only"]:
        # A read-only mount would still replay the journal, under the other servers' feet.
        subprocess.run(["blockdev", "--setro", str(found[0])], check=True)
    command = ["mount", "-r" if volume["read_only"] else "-w", str(found[0]), volume["path"]]
    if subprocess.run(command).returncode:
        raise OSError(f"The volume {volume['id']} has no file system that can be mounted.")


class Runner:
    def __init__(self, work: Dict[str, Any]) -> None:
        self._work = work
        self._is_shutting_down = False
        self._reported = ""
        self._reported_at = 0.0
        _STATE.mkdir(parents=True, exist_ok=True)
        saved = _STATE / "last-run.json"
        self._last_run: Dict[str, Any] = json.loads(saved.read_text()) if saved.exists() else {}

    def serve(self) -> None:
        signal.signal(signal.SIGTERM, self._shut_down)
        pause_s = 1.0
        while not self._is_shutting_down:
            metadata = read_metadata()
            if metadata is None or "nvlink_run" not in metadata:
                self._report(state="unreachable" if metadata is None else "ready")
            elif self._last_run.get("key") != _key(metadata):
                self._run(metadata)
                continue
            else:
                self._report_end(int(metadata["nvlink_run"]))
            pause_s = min(pause_s * 1.1, _REPEAT_S)
            self._sleep(pause_s)

    def _shut_down(self, *_: object) -> None:
        self._is_shutting_down = True

    def _sleep(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until and not self._is_shutting_down:
            time.sleep(0.25)

    def _is_due(self, state: str) -> bool:
        return state != self._reported or time.monotonic() > self._reported_at + _REPEAT_S

    def _report(self, state: str, **more: object) -> None:
        if self._is_due(state):
            frames.send(kind="state", state=state, **more)
            self._reported, self._reported_at = state, time.monotonic()

    def _report_end(self, run: int) -> None:
        last = self._last_run
        # The end of the log goes out twice, since the kernel may cut into one copy.
        if self._is_due(last["state"]) and last.setdefault("copies", 0) < 2:
            last["copies"] += 1
            Output(str(_LOG), run, last["log_start"]).send_last()
        self._report(last["state"], run=run, status=last["status"], at=last["at"])

    def _remember(self, **changed: object) -> None:
        self._last_run.update(changed, at=time.time(), copies=0)
        new = _STATE / "last-run.new"
        with new.open("w") as stream:
            json.dump(self._last_run, stream)
            stream.flush()
            os.fsync(stream.fileno())
        new.rename(_STATE / "last-run.json")

    def _run(self, metadata: Metadata) -> None:
        run = int(metadata["nvlink_run"])
        is_first = self._last_run.get("key", [None])[0] != metadata["nvlink_job"]
        _LOG.touch(0o600)
        start = _LOG.stat().st_size
        # This stands unless the command is seen to end.
        self._remember(key=_key(metadata), state="exited", status=INTERRUPTED, log_start=start)
        try:
            process = self._start(metadata, is_first)
        except (OSError, subprocess.SubprocessError) as error:
            with _LOG.open("a") as log:
                print(f"The command could not be started: {error}", file=log)
            self._remember(status=COULD_NOT_START)
            return
        had_notice = self._watch(process, run, Output(str(_LOG), run, start), _notice_s(metadata))
        code = process.returncode
        status = INTERRUPTED if self._is_shutting_down else code if code >= 0 else 128 - code
        # A full disk must not hide how the command ended.
        with contextlib.suppress(OSError):
            self._remember(state="stopped" if had_notice else "exited", status=status)
        self._report_end(run)

    def _start(self, metadata: Metadata, is_first: bool) -> "subprocess.Popen[bytes]":
        work = self._work
        for volume in work["volumes"]:
            mount(volume)
        # Its owner may have mended the script on this disk since the first run.
        if work["script"] and (is_first or not (_HOME / work["script"]["name"]).exists()):
            script = _HOME / work["script"]["name"]
            script.write_bytes(work["script"]["text"].encode())
            script.chmod(0o700)
        variables = {**os.environ, **environment(metadata, _STATE / "hostfile"), **work["env"]}
        line = work["command"]
        if "PATH" in work["env"]:  # The login shell has set another.
            line = f"export PATH={shlex.quote(variables['PATH'])}\n{line}"
        with _LOG.open("ab") as log:
            return subprocess.Popen(
                [shutil.which("bash") or "/bin/sh", "-l", "-c", line],
                cwd=str(_HOME),
                env={**variables, "HOME": str(_HOME)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _watch(
        self, process: "subprocess.Popen[bytes]", run: int, output: Output, notice_s: float
    ) -> bool:
        """Wait for the command's end, and return whether it got a signal for a notice."""
        signal_at: Optional[float] = None
        is_signalled = had_notice = False
        next_read = 0.0
        # A shell ends at the signal, while the program that it started is still saving.
        while process.poll() is None or (is_signalled and _signal_group(process.pid, 0)):
            self._report("running", run=run)
            with contextlib.suppress(OSError):
                output.send_new()
            now = time.monotonic()
            if now >= next_read and not is_signalled:
                next_read = now + max(1, notice_s / 4)
                signal_at = _signal_time(read_metadata(), notice_s, signal_at)
            is_due = signal_at is not None and now >= signal_at
            if (is_due or self._is_shutting_down) and not is_signalled:
                is_signalled, had_notice = _signal_group(process.pid, signal.SIGTERM), is_due
            time.sleep(0.5)
        return is_signalled and had_notice


def _key(metadata: Metadata) -> object:
    return [metadata["nvlink_job"], metadata["nvlink_run"]]


def _signal_time(
    metadata: Optional[Metadata], notice_s: float, before: Optional[float]
) -> Optional[float]:
    """When to pass a notice on, by the monotonic clock.

    All ranks choose the same moment, or the first to stop would break the others before they saved.
    """
    if metadata is None:
        return before
    try:
        stop = time.strptime(metadata["nvlink_notice"].split()[-1], "%Y-%m-%dT%H:%M:%SZ")
    except (LookupError, ValueError):
        return None
    save_s = seconds_to_save(notice_s)
    # The bound is for a guest whose clock is behind.
    wait_s = min(calendar.timegm(stop) - save_s - time.time(), notice_s - save_s)
    return before or time.monotonic() + wait_s


def _signal_group(group: int, number: int) -> bool:
    """Returns whether the group has any process."""
    try:
        os.killpg(group, number)
    except ProcessLookupError:
        return False
    return True


def _is_about_to_reboot() -> bool:
    """The tenant's user data may end with a reboot, which comes just after cloud-init has ended."""
    time.sleep(2)
    state = subprocess.run(["systemctl", "is-system-running"], stdout=subprocess.PIPE).stdout
    return b"stopping" in state or os.path.exists("/run/systemd/shutdown/scheduled")


def main() -> None:
    while not frames.ROOT and _is_about_to_reboot():
        pass
    Runner(json.loads(Path(sys.argv[1]).read_text())).serve()
