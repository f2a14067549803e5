"""``job logs`` and ``job wait``."""

from __future__ import annotations

import argparse
import dataclasses
import math
import re
from typing import TYPE_CHECKING

from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, escaping, queue_commands

if TYPE_CHECKING:
    from nvlink_sched.queue import schema
    from nvlink_sched.queue.client import Client

_LAST_LINES = 10


@dataclasses.dataclass
class _Stream:
    """One rank's log, as far as it has been printed."""

    job_id: str
    rank: int
    label: str
    since: int = 0
    unfinished_line: str = ""

    def new_lines(self, queue: Client, is_last: bool) -> list[str]:
        log = queue.log(self.job_id, self.rank, self.since)
        gap = f"[{log.dropped} earlier bytes are only on its disk]\n" if log.dropped else ""
        *lines, self.unfinished_line = (self.unfinished_line + gap + log.text).split("\n")
        self.since = log.next
        if is_last and self.unfinished_line:
            lines.append(self.unfinished_line)
        return [self.label + _as_a_terminal_shows(line) for line in lines]


def _as_a_terminal_shows(line: str) -> str:
    """A progress bar ends at its last state, and colours go. Other controls are spelt out."""
    plain = re.sub(r"\x1b\[[0-9;]*[mK]", "", line).rstrip("\r").rpartition("\r")[2]
    return escaping.printable(plain.expandtabs())


def _read_again(queue: Client, key: str, jobs: list[schema.Job]) -> list[schema.Job]:
    """By id, since a newer job may have taken the name."""
    from nvlink_sched.queue import sweeps

    own_id = sweeps.as_one(key, jobs).id
    return [queue.job(own_id)] if own_id == jobs[0].id else queue.job_or_sweep(own_id)


def _are_over(jobs: list[schema.Job]) -> bool:
    return all(job.state in queue_commands.JOB_IS_OVER for job in jobs)


def _exit_status(job: schema.Job) -> int:
    if job.exit_code is not None:
        return job.exit_code
    return int(job.state != "ended" or job.command is not None)


class Logs(base.Command):
    """Print the output of a job's command, also after its servers are gone.

    The queue keeps the last 64 KiB of each rank. With several ranks or a sweep, each
    line begins with its source.
    """

    audience = base.Audience.TENANTS
    example = """
        job logs train
        job logs train --rank 0 --follow
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("job", metavar="JOB", help="the name or id of a job or a sweep")
        add("--rank", metavar="N", type=arguments.whole, help="only this rank, from 0")
        add("--follow", action="store_true", help="until the job is over")

    def take_action(self, args: argparse.Namespace) -> None:
        queue = queue_commands.client(self)
        jobs = queue.job_or_sweep(args.job)
        ranks = range(jobs[0].count) if args.rank is None else [args.rank]
        streams: dict[str, list[_Stream]] = {job.id: [] for job in jobs}
        for job in jobs:
            for rank in ranks:
                label = " ".join([job.name] * (len(jobs) > 1) + [str(rank)] * (len(ranks) > 1))
                streams[job.id].append(_Stream(job.id, rank, label and f"{label}: "))

        def print_new() -> bool:
            # The jobs are read first, so that the log of one that is over is complete.
            now = _read_again(queue, args.job, jobs)
            for job in now:
                is_last = _are_over([job]) or not args.follow
                for stream in streams[job.id] if is_last or job.started_at else ():
                    for line in stream.new_lines(queue, is_last):
                        print(line, file=self.app.stdout, flush=True)
                if is_last:
                    streams[job.id] = []
            return _are_over(now)

        if args.follow:
            queue_commands.until(self, print_new, bool, math.inf)
        else:
            print_new()


class Wait(base.Command):
    """Wait until a job or a sweep is over, and exit with its command's status.

    That is the status of the first rank that failed, whose last lines are shown. A job
    that was cancelled, ran out of time or never started its command gives 1.
    """

    audience = base.Audience.TENANTS
    example = "job wait train"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("job", metavar="JOB", help="the name or id of a job or a sweep")

    def take_action(self, args: argparse.Namespace) -> None:
        from nvlink_sched.queue import sweeps

        queue = queue_commands.client(self)
        found = queue.job_or_sweep(args.job)
        jobs = queue_commands.until(
            self, lambda: _read_again(queue, args.job, found), _are_over, math.inf
        )
        whole = sweeps.as_one(args.job, jobs)
        self.note(f"{whole.name}: {whole.state}. {whole.message}")
        if failed := next(filter(_exit_status, jobs), None):
            self.exit_code = _exit_status(failed)
            if failed.failed_rank is not None:
                stream = _Stream(
                    failed.id, failed.failed_rank, f"{failed.name} {failed.failed_rank}: "
                )
                for line in stream.new_lines(queue, is_last=True)[-_LAST_LINES:]:
                    self.note(line)
