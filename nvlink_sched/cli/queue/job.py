"""``job show``, ``list``, ``cancel``, ``resume`` and ``extend``."""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING, Any, Callable

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import queue_commands
from nvlink_sched.cli.common.arguments import DURATION
from nvlink_sched.cli.common.queue_commands import JOB_IS_OVER

if TYPE_CHECKING:
    from nvlink_sched.queue import schema
    from nvlink_sched.queue.client import Client

_STARTED = ("running", *JOB_IS_OVER)
_LISTED = (
    *("id", "name", "state", "flavor", "count", "gpus", "priority"),
    *("place", "reason", "estimated_start", "stops_at"),
)
_TIMES = ("submitted_at", "started_at", "ended_at", "exit_code")


class OfOneJob(base.ShowOne):
    audience = base.Audience.TENANTS

    def follow(
        self, queue: Client, job: schema.Job, is_done: Callable[[schema.Job], bool]
    ) -> schema.Job:
        """Wait for a job, and tell each change on the way."""
        told = ""

        def has_arrived(now: schema.Job) -> bool:
            nonlocal told
            place = f", in place {now.place}" if now.place else ""
            line = f"{now.name} is {now.state}{place}. {now.message}".strip()
            if line != told:
                self.note(told := line)
            return is_done(now)

        return queue_commands.until(self, lambda: queue.job(job.id), has_arrived, math.inf)

    def wait_for_start(self, queue: Client, job: schema.Job) -> schema.Job:
        job = self.follow(queue, job, lambda now: now.state in _STARTED or bool(now.hold))
        self.exit_code = int(job.started_at is None and not job.hold)
        return job


class _OfNamedJob(OfOneJob):
    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("job", metavar="JOB", help="its name or id")


class Show(_OfNamedJob):
    """Show a job. One that waits has a place, a reason and an estimated start.

    The estimate comes from time limits and earlier run times, and is no promise.
    """

    example = "job show train"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("--wait", action="store_true", help="until it runs; exits 1 if never")

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.queue import sweeps

        queue = queue_commands.client(self)
        found = queue.job_or_sweep(args.job)
        # A job's own record has its activity, and a list has not.
        found[0] = self.wait_for_start(queue, found[0]) if args.wait else queue.job(found[0].id)
        return queue_commands.shown_job(sweeps.as_one(args.job, found), args.formatter)


class List(base.Lister):
    """List your project's jobs, oldest first. A sweep has one line, which counts its jobs."""

    audience = base.Audience.TENANTS
    example = """
        job list
        job list --all --all-projects
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        queue_commands.add_list_options(parser)
        parser.add_argument("--expand", action="store_true", help="a line for each job of a sweep")

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.queue import client, sweeps

        cloud = self.connect()
        found = list(client.Client(cloud).jobs(**queue_commands.list_query(args)))
        names_of = queue_commands.owner_names(cloud, found)
        by_line: dict[str, list[schema.Job]] = {}
        for job in found:
            by_line.setdefault(job.id if args.expand else job.array_id or job.id, []).append(job)
        of_project = ("project_id", "project") if args.all_projects else ()
        columns = (*_LISTED, *of_project, "user", *_TIMES)
        lines = []
        for key, jobs in by_line.items():
            one = sweeps.as_one(key, jobs)
            fields = {**queue_commands.plain(one), **names_of(one)}
            lines.append([*map(fields.get, columns), one.message if key == one.array_id else None])
        return (*columns, "sweep"), lines


class Cancel(OfOneJob):
    """Take jobs out of the queue, or end them. Servers that have run are shelved.

    --delete-servers also deletes what a job that is over has left, on the shelf or
    as images.
    One job is shown in full, and several by their states. With --wait, it exits 1
    if a server has not given its GPUs back, or was to be deleted and is kept.
    """

    example = """
        job cancel train
        job cancel sweep-1 sweep-2 --delete-servers --wait
        job cancel --ended --delete-servers
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("jobs", metavar="JOB", nargs="*", help="names or ids of jobs or sweeps")
        add("--ended", action="store_true", help="all the project's jobs that are over")
        add("--delete-servers", action="store_true", help="instead of shelving")
        add("--wait", action="store_true", help="until the GPUs are given back")

    def take_action(self, args: argparse.Namespace) -> Any:
        if bool(args.jobs) == args.ended or (args.ended and not args.delete_servers):
            raise exceptions.Error("Name the jobs, or give --ended with --delete-servers.")
        queue = queue_commands.client(self)
        # All are looked up first, so that a mistyped name changes nothing.
        named = [queue.job_or_sweep(key) for key in args.jobs]
        is_single = [len(found) for found in named] == [1]
        chosen = {
            job.id: job
            for found in named
            for job in found
            if len(found) == 1 or args.delete_servers or job.state not in JOB_IS_OVER
        }
        if args.ended:
            over = (job for job in queue.jobs(all="true") if job.state in JOB_IS_OVER)
            chosen = {
                job.id: job for job in over if job.servers or job.kept_servers or job.kept_images
            }

        jobs = []
        for job in chosen.values():
            try:
                jobs.append(queue.cancel(job.id, args.delete_servers))
            except exceptions.DoesNotFit as refusal:
                if is_single:
                    raise
                self.note(f"{job.name}: {refusal}")
                self.exit_code = 1
        if args.wait:
            jobs = [self._wait_for_cleanup(queue, job) for job in jobs]
        if is_single:
            return queue_commands.shown_job(jobs[0], args.formatter)
        return [job.id for job in jobs], [job.state for job in jobs]

    def _wait_for_cleanup(self, queue: Client, job: schema.Job) -> schema.Job:
        job = self.follow(
            queue, job, lambda now: now.state in JOB_IS_OVER and now.cleanup != "pending"
        )
        if job.cleanup or (job.delete_servers and (job.servers or job.kept_servers)):
            self.exit_code = 1
        return job


class Resume(_OfNamedJob):
    """Go on with the shelved servers of a job that has ended, failed or been cancelled.

    It waits for its turn as a new job does. Exits 1 if its servers cannot start
    again, and with --wait if it fails or is cancelled first.
    """

    example = """
        job resume train
        job resume train --time-limit 4h --wait
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("--time-limit", help="default: all of its last one", **DURATION)
        parser.add_argument("--wait", action="store_true", help="until it runs")

    def take_action(self, args: argparse.Namespace) -> Any:
        queue = queue_commands.client(self)
        job = queue.resume(queue.job(args.job).id, args.time_limit)
        if args.wait:
            job = self.follow(queue, job, lambda now: now.state in _STARTED)
            self.exit_code = int(job.state in ("failed", "cancelled"))
        return queue_commands.shown_job(job, args.formatter)


class Extend(_OfNamedJob):
    """Raise a job's time limit.

    Exits 1 if its GPUs are promised to someone else by then.
    """

    example = "job extend train --by 2h"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("--by", required=True, help="how much longer", **DURATION)

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.queue import client

        queue = queue_commands.client(self)
        asked = queue.extend(queue.job(args.job).id, args.by)
        job = queue_commands.until(
            self, lambda: queue.job(asked.id), lambda j: not j.pending_time_limit_s
        )
        client.check_extended(job)
        return queue_commands.shown_job(job, args.formatter)
