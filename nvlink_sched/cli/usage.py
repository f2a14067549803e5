"""``usage``: GPUs and GPU-hours by project."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import decimal
import re
from typing import Any

from nvlink_sched import exceptions
from nvlink_sched.cli import arguments, base
from nvlink_sched.reports import usage
from nvlink_sched.reports.demand import Demands

_UTC = datetime.timezone.utc
_COLUMNS = ("project_id", "project", "model", "gpus_now", "gpu_hours")


def _time(text: str) -> datetime.datetime:
    try:
        found = datetime.datetime.fromisoformat(re.sub("[Zz]$", "+00:00", text.strip()))
        return found.astimezone(_UTC) if found.tzinfo else found.replace(tzinfo=_UTC)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time, such as 2026-03-01 or 2026-03-01T08:00+01:00"
        ) from None


def _price(text: str) -> tuple[str, decimal.Decimal]:
    model, amount = arguments.pair(text)
    if not re.fullmatch(r"[0-9]{1,12}(\.[0-9]{1,8})?", amount):
        raise argparse.ArgumentTypeError(f"{amount!r} is not a price, such as 2.50")
    return model.lower(), decimal.Decimal(amount)


class Usage(base.Lister):
    """Show each project's GPUs now, and its GPU-hours over a period.

    Deleted and stopped servers count; time on the shelf does not. A resized
    server counts at its last flavor throughout.
    """

    example = """
        usage
        usage --start 2026-03-01 --end 2026-04-01 --price h100=2.50 -f csv
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        add = parser.add_argument
        add("--start", type=_time, metavar="TIME", help="UTC (default: the start of the month)")
        add("--end", type=_time, metavar="TIME", help="not included (default: now)")
        add("--project", help="only this project")
        add(
            "--price",
            type=_price,
            action="append",
            default=[],
            metavar="MODEL=AMOUNT",
            help="the price of one GPU-hour (repeatable)",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> Any:
        from nvlink_sched.cloud import calls, history, projects, reader

        period = _period(parsed_args.start, parsed_args.end)
        cloud = self.connect()
        snapshot = reader.read(cloud, progress=self.app.stderr)
        only = parsed_args.project and projects.id_of(snapshot.projects, parsed_args.project)
        demands = Demands(snapshot)

        def wanted(life: usage.Life) -> bool:
            return only in (None, life.project_id) and bool(usage.gpus_of(life.flavor, demands))

        with contextlib.closing(calls.Calls(cloud, self.app.stderr)) as reading:
            lives = history.read(reading, period, wanted)
        hours, now = usage.gpu_hours(lives, demands, period), usage.gpus_now(snapshot)
        rows = [
            (key[0], snapshot.projects.get(key[0], ""), key[1], now[key], hours.get(key, 0.0))
            for key in {*hours, *now}
            if only in (None, key[0])
        ]
        rows.sort(key=lambda row: (row[1], row[0], row[2]))

        self.note(f"From {period.start:%F %T} to {period.end:%F %T} UTC.")
        if resized := usage.resized(lives, period):
            self.note(f"Resized, and counted at their last flavor: {', '.join(resized)}.")
        prices = dict(parsed_args.price)
        if not prices:
            return _COLUMNS, [(*row[:4], round(row[4], 4)) for row in rows]
        if unpriced := sorted({row[2] for row in rows} - set(prices)):
            self.note(f"No --price was given for {', '.join(unpriced)}.")
        priced = [(*row[:4], *_bill(row[4], prices.get(row[2]))) for row in rows]
        return (*_COLUMNS, "price", "cost"), priced


def _period(start: datetime.datetime | None, end: datetime.datetime | None) -> usage.Period:
    now = datetime.datetime.now(_UTC).replace(microsecond=0)
    end = min(end or now, now)
    if start is None:
        # An end at the turn of the month means the month before.
        last = end - datetime.timedelta(seconds=1)
        start = datetime.datetime(last.year, last.month, 1, tzinfo=_UTC)
    if start >= end:
        raise exceptions.Error("--start must be in the past, and before --end.")
    return usage.Period(start, end)


def _bill(hours: float, price: decimal.Decimal | None) -> tuple[float, float | None, float | None]:
    """From the hours as shown, so that anyone can check the line."""
    shown = round(hours, 4)
    if price is None:
        return shown, None, None
    cost = decimal.Decimal(str(shown)) * price
    return shown, float(price), float(cost.quantize(decimal.Decimal("0.01"), decimal.ROUND_HALF_UP))
