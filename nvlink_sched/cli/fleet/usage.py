"""``usage``: GPUs and GPU-hours by project."""

from __future__ import annotations

import argparse
import decimal
import re
from typing import Any

from nvlink_sched.cli import base
from nvlink_sched.cli.common import arguments, snapshots
from nvlink_sched.cli.common.arguments import REPEATED

_COLUMNS = ("project_id", "project", "model", "gpus_now", "gpu_hours")
_BY = {
    "project": (),
    "user": ("user_id", "user"),
    "server": ("user_id", "server_id", "server_name", "user"),
}
_STATES = ("active_gpu_hours", "idle_gpu_hours", "stopped_gpu_hours", "unknown_gpu_hours")


def _price(text: str) -> tuple[str, decimal.Decimal]:
    model, amount = arguments.pair(text)
    if not re.fullmatch(r"[0-9]{1,12}(\.[0-9]{1,8})?", amount):
        raise argparse.ArgumentTypeError(f"{amount!r} is not a price, such as 2.50")
    return model.lower(), decimal.Decimal(amount)


class Usage(base.Lister):
    """Show each project's GPUs now, and its GPU-hours over a period.

    Deleted and stopped servers count; time on the shelf does not. Where the
    queue runs, this reads its ledger, and a member sees their own project.
    The hours are then also divided by what the guests reported of their GPUs.
    Otherwise it reads Nova's records, in which a resized server has its last
    flavor throughout.
    """

    audience = base.Audience.TENANTS
    example = """
        usage
        usage --start 2026-03-01 --end 2026-04-01 --price h100=2.50 -f csv
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add(
            "--start",
            type=arguments.time,
            metavar="TIME",
            help="UTC (default: the start of the month)",
        )
        add("--end", type=arguments.time, metavar="TIME", help="not included (default: now)")
        add("--project", help="only this project")
        add(
            "--price",
            type=_price,
            metavar="MODEL=AMOUNT",
            help="the price of one GPU-hour (repeatable)",
            **REPEATED,
        )
        add("--by", choices=_BY, default="project", help="user and server need the ledger")
        add("--from-nova", action="store_true", help="do not read the ledger")

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.operations import billing
        from nvlink_sched.queue.billing import Bill

        period, prices = billing.period(args.start, args.end), dict(args.price)
        cloud = self.connect()
        bill = Bill(
            cloud=cloud,
            period=period,
            project=args.project,
            by=args.by,
            prices=prices,
            tell=self.note,
            progress=self.app.stderr,
        )
        lines = bill.lines(lambda: snapshots.read_cloud(self, cloud), not args.from_nova)
        if prices and (unpriced := sorted({line.model for line in lines} - set(prices))):
            self.note(f"No --price was given for {', '.join(unpriced)}.")
        columns = (*_COLUMNS, *(("price", "cost") if prices else ()), *_BY[args.by])
        if any(line.unknown_gpu_hours is not None for line in lines):
            columns += _STATES
        return columns, [tuple(getattr(line, name) for name in columns) for line in lines]
