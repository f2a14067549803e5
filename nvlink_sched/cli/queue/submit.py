"""``job submit`` and ``job authorize``."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING, Any

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, cloud_options, job_options, queue_commands
from nvlink_sched.cli.common.arguments import DURATION, REPEATED
from nvlink_sched.cli.queue.job import OfOneJob
from nvlink_sched.files import text
from nvlink_sched.fleet import selectors
from nvlink_sched.fleet.snapshot import Flavor

if TYPE_CHECKING:
    from openstack.connection import Connection

    from nvlink_sched.queue import schema
    from nvlink_sched.queue.client import Client

_MAX_SCRIPT_BYTES = 64 << 10


class Submit(OfOneJob):
    """Put a job in the queue. Its servers start together, in its turn.

    With a command, the job ends when the command does. At its time limit or when it
    is preempted, its servers get notice, and are shut down and shelved. Exits 1 if
    the job can never fit, and with --wait if it never started.
    """

    example = """
        job submit train --gpus 8 --count 4 --image ubuntu --command 'torchrun train.py'
        job submit sweep --gpus 1 --image ubuntu --script try.sh --array 1-30%4 --preemptible
        job submit desk --gpus 1 --image ubuntu --time-limit 12h --wait
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        job_options.add_server_options(parser, need_image=False)
        add = parser.add_argument_group("its work").add_argument
        add("--command", dest="shell_line", metavar="LINE", help="for each server's shell, as root")
        add("--script", metavar="FILE", help="put into /root, and run unless there is a --command")
        add(
            "--env",
            metavar="NAME[=VALUE]",
            help="by default your own value (repeatable)",
            **REPEATED,
        )
        add(
            "--volume",
            metavar="VOLUME[:PATH]",
            help="mount it, by default on /data (repeatable)",
            **REPEATED,
        )
        add(
            "--restarts",
            metavar="N",
            type=arguments.whole,
            default=0,
            help="after a failed rank or a dead host",
        )
        add(
            "--array",
            metavar="RANGE",
            help="a job for each index, such as 1-30, or 1-30%%4 for four at a time",
        )
        add(
            "--own-servers",
            action="store_true",
            help="only get the GPUs, for servers that you or Terraform then create",
        )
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
        add(
            "--idle-limit", help="give it notice when its GPUs have been idle this long", **DURATION
        )
        add(
            "--after",
            metavar="JOB",
            help="once this job or sweep has succeeded (repeatable)",
            **REPEATED,
        )
        add("--reservation", help="run within this reservation, by name or id")
        add("--wait", action="store_true", help="until it runs; Ctrl-C leaves it in the queue")
        add("--wait-for-capacity", help="fail if it has not started after this long", **DURATION)
        add(
            "--timeout",
            default=1800,
            help="for the servers to start, and again for the command (default: 30m)",
            **DURATION,
        )
        cloud_options.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.operations import offers
        from nvlink_sched.queue import client, sweeps

        for name in ("time_limit", "wait_for_capacity", "timeout", "idle_limit"):
            if getattr(args, name) is not None and getattr(args, name) < 1:
                raise exceptions.Error(f"--{name.replace('_', '-')} must be 1s or more.")
        if not (args.image or args.own_servers):
            raise exceptions.Error("Give the servers' --image.")
        new, selector = _new_job(args), job_options.selector(args)

        def question(cloud: Connection) -> tuple[Client, list[Flavor]]:
            return client.Client(cloud), offers.flavors(cloud)

        answers = cloud_options.ask(self, args, question)
        for sentence in selector.unknown_models(f for each in answers for f in each.value[1]):
            self.note(sentence)
        refusals = []
        for answer in answers:
            target = str(answer.target)
            queue, flavors = answer.value[0], selector.select(answer.value[1])
            new.flavors = [each.flavor.id for each in flavors[:16]]
            new.reservation_id = args.reservation and queue.reservation(args.reservation).id
            new.after = [sweeps.as_one(key, queue.job_or_sweep(key)).id for key in args.after]
            try:
                if not flavors:
                    raise exceptions.DoesNotFit(selectors.NO_MATCH)
                job = queue.submit(new)
            except exceptions.DoesNotFit as refusal:
                refusals.append(f"{target}: {refusal}" if target else str(refusal))
                continue
            where = f" in {target}" if target else ""
            kind = "sweep" if job.array_id else "job"
            self.note(f"Submitted {kind} {job.array_id or job.id}{where}.")
            self.note(_what_becomes_of_the_disks(new))
            job = self.wait_for_start(queue, job) if args.wait else job
            if job.array_id:
                job = sweeps.as_one(job.array_id, queue.job_or_sweep(job.array_id))
            return queue_commands.shown_job(job, args.formatter)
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
        command=args.shell_line,
        script=None if args.script is None else _script(args.script),
        env=dict(map(_variable, args.env)),
        volumes=list(map(_volume, args.volume)),
        restarts=args.restarts,
        array=args.array,
        idle_limit_s=args.idle_limit,
        own_servers=args.own_servers,
    )


def _script(path: str) -> schema.Script:
    from nvlink_sched.queue import schema

    name = "script" if path == "-" else os.path.basename(path)
    return schema.Script(name, text.read(path, _MAX_SCRIPT_BYTES))


def _variable(given: str) -> tuple[str, str]:
    """No message here may quote a value."""
    name, equals, value = given.partition("=")
    if not (name.isidentifier() and name.isascii()):
        raise exceptions.Error("--env takes NAME=VALUE, with a name of letters, digits and _.")
    if not equals and name not in os.environ:
        raise exceptions.Error("An --env without a value names a variable that is not set here.")
    return name, value if equals else os.environ[name]


def _volume(given: str) -> schema.Volume:
    from nvlink_sched.queue import schema

    name, separator, path = given.partition(":/")
    return schema.Volume(name, f"/{path}") if separator else schema.Volume(name)


def _what_becomes_of_the_disks(new: schema.NewJob) -> str:
    if new.delete_servers:
        return "When it stops, its servers are deleted, with all that is on their disks."
    if new.array and not new.volume_gib:
        return (
            f"When a command has exited, its disks are kept as images named {new.name}_INDEX-disk, "
            "and its servers are deleted."
        )
    return "When it stops, its servers are shelved. They keep their disks, and count in your quota."


class Authorize(base.Command):
    """Let your application credentials submit jobs in this project, as CI needs.

    Run it once, logged in as yourself. It makes a Keystone trust that stays.
    """

    audience = base.Audience.TENANTS
    example = """
        job authorize
        job authorize --revoke
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--revoke", action="store_true", help="their jobs that wait then fail")

    def take_action(self, args: argparse.Namespace) -> None:
        queue = queue_commands.client(self)
        if args.revoke:
            queue.revoke()
            self.note("Your application credentials can no longer submit jobs in this project.")
        else:
            trust_id = queue.authorize()
            self.note(f"Your application credentials can submit jobs here, by trust {trust_id}.")
