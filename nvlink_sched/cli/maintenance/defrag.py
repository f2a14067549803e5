"""``defrag``."""

from __future__ import annotations

import argparse

from nvlink_sched import exceptions
from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, move_commands, snapshots
from nvlink_sched.cli.common.arguments import COUNT, DURATION, NAME_LIST
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.moves import MovePermissions
from nvlink_sched.operations.maintenance import defrag, outcomes
from nvlink_sched.reports import capacity, explain

MOST_MOVES = 100


class Defrag(move_commands.MovingCommand):
    """Find the fewest cold migrations after which a flavor fits.

    A cold migration reboots the guest, so a plan that moves only stopped servers comes
    first. Servers stay in their zone, cell and clique and keep to their server group;
    locked ones stay where they are. With --apply it moves one server at a time and
    stops at the first surprise; run it again to go on. Exits 1 if it finds no plan.
    """

    example = """
        defrag --for gpu.h100.x8
        defrag --for gpu.h100.x8 --zone az1 --apply
        defrag --for gpu.h100.x8 --hold-for research --apply
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        add = parser.add_argument
        add("--for", dest="flavor", metavar="FLAVOR", required=True, help="what should fit")
        add("--count", type=arguments.count, default=1, help="how many of it (default: 1)")
        arguments.add_zone(parser, "zone", "the availability zone in which it should fit")
        add(
            "--max-moves",
            default=8,
            help="the most moves that a plan may have (default: 8)",
            **COUNT,
        )
        add(
            "--exclude-project",
            metavar="NAME,...",
            help="move no server of these projects",
            **NAME_LIST,
        )
        add("--hold-for", metavar="PROJECT", help="keep the room for this project's use of FLAVOR")
        add(
            "--hold-time",
            default=2 * 3600,
            help="how long, from before the first move (default: 2h)",
            **DURATION,
        )

    def take_action(self, args: argparse.Namespace) -> base.Table:

        if args.max_moves > MOST_MOVES:
            raise exceptions.Error(f"--max-moves can be {MOST_MOVES} at most. Run it in rounds.")
        cloud, fleet, begun = self.begin(args)
        flavor = fleet.flavor(args.flavor)
        fleet.check_zone(args.zone)
        hold = None
        if args.hold_for:
            project = snapshots.project_id(fleet.snapshot, args.hold_for) or args.hold_for
            hold = defrag.new_hold(project, flavor, args.hold_time)
            fleet = Fleet(defrag.without_earlier_hold(fleet.snapshot, hold))
        for line in capacity.caveats(fleet, [flavor]):
            self.note(line)
        spared = (
            snapshots.project_id(fleet.snapshot, each) or each for each in args.exclude_project
        )
        demand, permissions = fleet.demands.of(flavor), MovePermissions(frozenset(spared))
        plan = defrag.plan(fleet, demand, args.count, args.zone, args.max_moves, permissions)
        where = ", ".join(plan.hosts)
        if plan.moves is None:
            verb = "There is" if plan.proven else "The search found"
            self.note(
                f"{verb} no plan of at most {args.max_moves} moves after which {flavor.name} "
                f"fits. `explain {flavor.name}` shows what is in the way."
            )
        elif not plan.moves:
            self.note(f"{flavor.name} fits on {where} with no {'further ' if begun else ''}move.")
        else:
            least = "the fewest possible" if plan.proven else "the fewest that the search found"
            kind = "all of stopped servers" if plan.only_stopped else least
            self.note(
                f"Moves after which {flavor.name} fits on {where}: {len(plan.moves)}, {kind}."
            )

        goes_to_a_job = not hold and defrag.kept_for_a_job(fleet)
        if goes_to_a_job and plan.moves is not None:
            self.note("Jobs wait in the queue, and have the first claim to this room.")
        if hold and cloud and args.apply and plan.moves is not None:
            from nvlink_sched.cloud import holds

            holds.replace(cloud, hold, plan.devices)
            self.note(f"Held for {args.hold_for}. `queue release --defrag` ends that early.")
        rows = self.carry_out(cloud, fleet, [*begun, *(plan.moves or ())], args)
        if plan.moves is None:
            self.exit_code = 1
        elif args.apply and rows and not (self.exit_code or goes_to_a_job):
            snapshot = snapshots.read(self, args, cloud)
            after = Fleet(defrag.without_earlier_hold(snapshot, hold) if hold else snapshot)
            result = explain.flavor(after, flavor, args.count, args.zone)
            self.exit_code = 0 if result.fits else 1
            self.note(f"{flavor.name} now: {result.summary[0]}")
        return outcomes.MoveRow._fields, rows
