"""``job submit``, ``show``, ``list``, ``cancel``, ``resume`` and ``extend``."""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING, Any, Callable

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import cloud_options, job_options, queue_commands
from nvlink_sched.cli.common.arguments import DURATION
from nvlink_sched.fleet import selectors
from nvlink_sched.fleet.snapshot import Flavor

if TYPE_CHECKING:
    from openstack.connection import Connection

    from nvlink_sched.queue import schema
    from nvlink_sched.queue.client import Client

_OVER = ("ended", "failed", "cancelled")
_STARTED = ("running", *_OVER)
_LISTED = (
    *("id", "name", "state", "flavor", "count", "gpus", "priority"),
    *("place", "reason", "estimated_start", "stops_at"),
)


class _OfOneJob(base.ShowOne):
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
        job = self.follow(queue, job, lambda now: now.state in _STARTED)
        self.exit_code = int(job.started_at is None)
        return job


class Submit(_OfOneJob):
    """Put a job in the queue. Its servers start together, in its turn.

    At its time limit or when it is preempted, its servers get notice, and are shut
    down and shelved. Exits 1 if the job can never fit, and with --wait if it never
    started.
    """

    example = """
        job submit train --gpus 8 --count 4 --image ubuntu --time-limit 12h
        job submit sweep --gpus 1 --image ubuntu --preemptible --delete-servers --wait
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        job_options.add_server_options(parser)
        add = parser.add_argument_group("its turn").add_argument
        add("--time-limit", help="such as 12h; a short one starts sooner", **DURATION)
        add("--priority", choices=("low", "normal", "high"), default="normal", help="its class")
        add("--preemptible", action="store_true", help="it yields to others, and counts half")
        add("--delete-servers", action="store_true", help="delete them instead of shelving")
        add(
            "--discard-ephemeral",
            action="store_true",
            help="let the flavor's ephemeral disk be destroyed when a server is shelved",
        )
        add("--reservation", help="run within this reservation, by name or id")
        add("--wait", action="store_true", help="until it runs; Ctrl-C leaves it in the queue")
        add("--wait-for-capacity", help="fail if it has not started after this long", **DURATION)
        add("--timeout", default=1800, help="for the servers to start (default: 30m)", **DURATION)
        cloud_options.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.operations import offers
        from nvlink_sched.queue.client import Client

        for name in ("time_limit", "wait_for_capacity", "timeout"):
            if getattr(args, name) is not None and getattr(args, name) < 1:
                raise exceptions.Error(f"--{name.replace('_', '-')} must be 1s or more.")
        new, selector = _new_job(args), job_options.selector(args)

        def question(cloud: Connection) -> tuple[Client, list[Flavor]]:
            return Client(cloud), offers.flavors(cloud)

        answers = cloud_options.ask(self, args, question)
        for sentence in selector.unknown_models(f for each in answers for f in each.value[1]):
            self.note(sentence)
        refusals = []
        for answer in answers:
            target = str(answer.target)
            queue, flavors = answer.value[0], selector.select(answer.value[1])
            new.flavors = [each.flavor.id for each in flavors[:16]]
            new.reservation_id = args.reservation and queue.reservation(args.reservation).id
            try:
                if not flavors:
                    raise exceptions.DoesNotFit(selectors.NO_MATCH)
                job = queue.submit(new)
            except exceptions.DoesNotFit as refusal:
                refusals.append(f"{target}: {refusal}" if target else str(refusal))
                continue
            where = f" in {target}" if target else ""
            self.note(f"Submitted job {job.id}{where}.")
            return queue_commands.shown(self.wait_for_start(queue, job) if args.wait else job)
        raise exceptions.DoesNotFit("\n".join(refusals))


def _new_job(args: argparse.Namespace) -> schema.NewJob:
    from nvlink_sched.queue import client

    return client.new_job(
        job_options.job(args),
        flavors=[],
        max_wait_s=args.wait_for_capacity,
        time_limit_s=args.time_limit,
        priority=args.priority,
        preemptible=args.preemptible,
        delete_servers=args.delete_servers,
        discard_ephemeral=args.discard_ephemeral,
    )


class _OfNamedJob(_OfOneJob):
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
        queue = queue_commands.client(self)
        job = queue.job(args.job)
        return queue_commands.shown(self.wait_for_start(queue, job) if args.wait else job)


class List(base.Lister):
    """List your project's jobs, oldest first."""

    audience = base.Audience.TENANTS
    example = """
        job list
        job list --all --all-projects
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        queue_commands.add_list_options(parser)

    def take_action(self, args: argparse.Namespace) -> Any:
        columns = (*_LISTED, "project_id") if args.all_projects else _LISTED
        jobs = queue_commands.client(self).jobs(**queue_commands.list_query(args))
        return columns, [[job[name] for name in columns] for job in map(queue_commands.plain, jobs)]


class Cancel(_OfOneJob):
    """Take jobs out of the queue, or end them. Servers that have run are shelved.

    --delete-servers also deletes what a job that is over has left on the shelf.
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
        add("jobs", metavar="JOB", nargs="*", help="names or ids")
        add("--ended", action="store_true", help="all the project's jobs that are over")
        add("--delete-servers", action="store_true", help="instead of shelving")
        add("--wait", action="store_true", help="until the GPUs are given back")

    def take_action(self, args: argparse.Namespace) -> Any:
        if bool(args.jobs) == args.ended or (args.ended and not args.delete_servers):
            raise exceptions.Error("Name the jobs, or give --ended with --delete-servers.")
        queue = queue_commands.client(self)
        # All are looked up first, so that a mistyped name changes nothing.
        chosen = {job.id: job for job in map(queue.job, args.jobs)}
        if args.ended:
            over = (job for job in queue.jobs(all="true") if job.state in _OVER)
            chosen = {job.id: job for job in over if job.servers or job.kept_servers}
        is_single = len(args.jobs) == 1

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
            return queue_commands.shown(jobs[0])
        return [job.id for job in jobs], [job.state for job in jobs]

    def _wait_for_cleanup(self, queue: Client, job: schema.Job) -> schema.Job:
        job = self.follow(queue, job, lambda now: now.state in _OVER and now.cleanup != "pending")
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
        return queue_commands.shown(job)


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
        return queue_commands.shown(job)
