"""``maintenance create``, ``list``, ``done``, ``delete`` and ``run``."""

from __future__ import annotations

import argparse
import contextlib
import math
import time
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, snapshots
from nvlink_sched.cli.common.arguments import COUNT, DURATION, NAME_LIST
from nvlink_sched.files.lists import listed
from nvlink_sched.fleet import maintenance
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.model import times
from nvlink_sched.model.windows import Stage, Window
from nvlink_sched.reports import windows as report

if TYPE_CHECKING:
    from openstack.connection import Connection

_HOSTS: dict[str, Any] = {"action": "extend", "default": [], "metavar": "HOST", "nargs": "+"}


def _host_names(args: argparse.Namespace) -> list[str]:
    return [name for given in args.host for name in given.split(",")]


def _note_who_runs_it(command: base.Command, snapshot: Snapshot) -> None:
    if snapshot.queue and snapshot.queue.health == "absent":
        command.note("This cloud has no queue, so keep 'maintenance run' running to carry it out.")


class Create(base.Lister):
    """Plan a maintenance window for some hosts, and show whom it would hit.

    Until the start, the hosts get only jobs that end in time, and direct launches
    only when no other host has room. At the start they are disabled, and jobs get
    notice and resume later or elsewhere. Other servers stay, unless you give --move.
    A host returns at the end, or at `maintenance done`. Exits 1 for an overlap.
    """

    example = """
        maintenance create bios --host gpu-01 gpu-02 --start 2026-03-01T08:00 --for 4h --apply
        maintenance create firmware --clique rack-1 --for 1h --rolling 2 --move --apply
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("name", metavar="NAME", help="small letters, digits and hyphens")
        add("--host", help="these hosts", **_HOSTS)
        add("--clique", metavar="ID,...", help="all hosts of these cliques", **NAME_LIST)
        add("--all-hosts", action="store_true", help="every GPU host")
        add("--start", metavar="TIME", type=arguments.time, help="UTC (default: now)")
        add(
            "--for",
            dest="length",
            required=True,
            help="such as 4h; with --rolling, for each host from when it is ready",
            **DURATION,
        )
        add("--rolling", default=0, help="so many hosts at a time, the emptiest first", **COUNT)
        add("--move", action="store_true", help="cold-migrate the other servers, locked ones too")
        add(
            "--verify-image",
            metavar="IMAGE",
            help="a host returns only once `verify` passes with this",
        )
        add(
            "--over-reservations",
            action="store_true",
            help="go on though reservations overlap it; they get other GPUs if there are any",
        )
        add("--apply", action="store_true", help="make the window; without this, only show it")

    def take_action(self, args: argparse.Namespace) -> base.Table:
        from nvlink_sched.operations import jobs
        from nvlink_sched.operations.maintenance import windows

        if not (args.host or args.clique or args.all_hosts):
            raise exceptions.Error("Give its hosts with --host, --clique or --all-hosts.")
        cloud = self.connect()
        snapshot, now = snapshots.read_cloud(self, cloud), time.time()
        hosts = windows.chosen_hosts(snapshot, _host_names(args), args.clique)
        hosts = list(snapshot.gpu_hosts) if args.all_hosts else hosts
        start = int(args.start.timestamp() if args.start else now)
        image = args.verify_image and jobs.look_up(
            "image", cloud.image.find_image, args.verify_image
        )
        window = Window(
            name=args.name,
            start=start,
            end=start + math.ceil(args.length),
            at_a_time=args.rolling,
            moves_servers=args.move,
            image=image.id if image else "",
        )
        windows.check_new(snapshot, hosts, window, now)
        hits = list(report.hits(snapshot, hosts, window))
        until = (
            f"{args.rolling} at a time" if args.rolling else f"until {times.in_words(window.end)}"
        )
        names = listed([host.name for host in hosts])
        self.note(f"{window.name} takes {names} from {times.in_words(start)}, {until}.")
        if snapshot.queue and snapshot.queue.health != "absent":
            self.note("Until then, no job without a time limit starts there, unless preemptible.")

        if not args.over_reservations and (why := windows.why_not_clear(snapshot, hits)):
            self.note(f"{why} Choose another time, or add --over-reservations.")
            self.exit_code = 1
        elif args.apply:
            windows.create(cloud, hosts, window)
            windows.announce(cloud, snapshots.read_cloud(self, cloud))
            self.note("The window is made, and its servers' metadata has its time.")
            _note_who_runs_it(self, snapshot)
        else:
            self.note(base.ONLY_A_PLAN)
        return report.Hit._fields, hits


class List(base.Lister):
    """List the hosts of each maintenance window, with their stage and their servers.

    A host is planned, emptying, ready for the work, verifying or failed. It leaves
    the list when it returns.
    """

    example = "maintenance list"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        snapshots.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> base.Table:
        return report.Progress._fields, list(report.progress(snapshots.read(self, args)))


class _Change(base.Lister):
    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME", help="the window")
        parser.add_argument("--host", help="only these hosts", **_HOSTS)
        parser.add_argument("--apply", action="store_true", help="without this, only show it")

    def change(
        self,
        args: argparse.Namespace,
        cloud: Connection,
        members: Sequence[tuple[Host, Window]],
        act: Callable[[Connection, Host, Window], bool],
    ) -> base.Table:
        from nvlink_sched.operations.maintenance import windows

        if args.apply:
            missed = [host.name for host, window in members if not act(cloud, host, window)]
            windows.announce(cloud, snapshots.read_cloud(self, cloud))
            if missed:
                self.note(f"The window has just moved on for {listed(missed)}. Run this again.")
                self.exit_code = 1
        else:
            self.note(base.ONLY_A_PLAN)
        return ("host", "stage"), [(host.name, window.stage.value) for host, window in members]


class Done(_Change):
    """Say that the work is over, so that hosts return before their window ends.

    By default, for the window's hosts that are ready. Name a host that has failed
    to return it too, after which a rolling window goes on. A window with
    --verify-image verifies each host first.
    """

    example = "maintenance done firmware --host gpu-01 --apply"

    def take_action(self, args: argparse.Namespace) -> base.Table:
        from nvlink_sched.operations.maintenance import windows

        cloud = self.connect()
        snapshot = snapshots.read_cloud(self, cloud)
        members = windows.find(snapshot, args.name, _host_names(args))
        if not args.host:
            members = [each for each in members if each[1].stage is Stage.READY]
        if not members:
            raise exceptions.DoesNotFit(f"No host of {args.name} is ready. See 'maintenance list'.")
        for host, window in members:
            if why := windows.why_not_done(host, window):
                raise exceptions.DoesNotFit(
                    f"{why} Wait for it, or take it out with "
                    f"'maintenance delete {args.name} --host {host.name}'."
                )
        if members[0][1].image:
            self.note("Each host is verified before it returns. 'maintenance list' shows how far.")
            _note_who_runs_it(self, snapshot)
        return self.change(args, cloud, members, windows.finish)


class Delete(_Change):
    """Call a maintenance window off, for all its hosts or some.

    The hosts return at once and unverified, whatever their stage.
    """

    example = """
        maintenance delete firmware --apply
        maintenance delete firmware --host gpu-01 --apply
    """

    def take_action(self, args: argparse.Namespace) -> base.Table:
        from nvlink_sched.operations.maintenance import windows

        cloud = self.connect()
        members = windows.find(snapshots.read_cloud(self, cloud), args.name, _host_names(args))
        return self.change(args, cloud, members, windows.remove)


class Run(base.Command):
    """Carry out the maintenance windows of a cloud without a queue, until none is left.

    Run one at a time. After an interruption, run it again.
    """

    example = "maintenance run"

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--interval", default=10.0, help="the pause between steps (default: 10s)", **DURATION
        )

    def take_action(self, args: argparse.Namespace) -> None:
        from nvlink_sched.cloud import reader
        from nvlink_sched.operations.maintenance.window_runner import WindowRunner

        cloud = self.connect()
        snapshot = snapshots.read_cloud(self, cloud)
        if snapshot.queue is None or snapshot.queue.health != "absent":
            raise exceptions.Error("This cloud has a queue, which carries out its windows.")
        runner = WindowRunner(cloud, lambda: reader.read(cloud), self.note, self._surviving)
        while maintenance.needs_attention(snapshot) or runner.is_working:
            with self._surviving("The cloud was not read"):
                snapshot = reader.refresh(cloud, snapshot)
                runner.step(snapshot)
            time.sleep(args.interval)
        self.note("No window is left.")

    @contextlib.contextmanager
    def _surviving(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note(f"{consequence}. {base.describe(error)}")
