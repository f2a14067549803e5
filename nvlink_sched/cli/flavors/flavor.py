"""``flavor list`` and ``flavor find``."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from nvlink_sched.cli import base
from nvlink_sched.cli.common import cloud_options, job_options
from nvlink_sched.fleet import selectors
from nvlink_sched.fleet.snapshot import Flavor

if TYPE_CHECKING:
    from openstack.connection import Connection


_COLUMNS = (
    *("name", "model", "gpus", "gpu_memory_mib", "vendor", "architecture"),
    *("vcpus", "ram_mib", "disk_gib", "same_clique"),
)


def _row(each: selectors.GpuFlavor) -> tuple[Any, ...]:
    flavor = each.flavor
    return (
        *(flavor.name, each.model, each.gpus, each.memory_mib, each.vendor, each.architecture),
        *(flavor.vcpus, flavor.ram_mib, flavor.disk_gib, each.same_clique),
    )


class List(base.Lister):
    """List the published GPU flavors that you may use; for an administrator, all."""

    audience = base.Audience.TENANTS
    example = "flavor list -f json"

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.operations import offers

        found = selectors.gpu_flavors(offers.flavors(self.connect(), of_all_projects=True))
        return (*_COLUMNS, "public"), [(*_row(each), each.flavor.public) for each in found]


class Find(base.Lister):
    """List the flavors that meet a need, best first, and whether the job fits now.

    It counts your project's quota. Exits 1 if there is none, or none fits.
    """

    audience = base.Audience.TENANTS
    example = """
        flavor find --gpus 4 --model a100,h100
        flavor find --min-gpu-memory 80G --vendor nvidia --cloud east,west
    """

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        job_options.add_selector_options(parser, need_gpus=False)
        cloud_options.add_options(parser)

    def take_action(self, args: argparse.Namespace) -> Any:
        from nvlink_sched.operations import offers

        selector, count = job_options.selector(args), args.count
        visible: list[Flavor] = []

        def question(cloud: Connection) -> list[offers.FlavorOffer]:
            flavors = offers.flavors(cloud)
            visible.extend(flavors)
            found = offers.of(cloud, selector.select(flavors), args.availability_zone)
            return offers.within_quota(cloud, found)

        answers = cloud_options.ask(self, args, question)
        for sentence in selector.unknown_models(visible):
            self.note(sentence)
        found = [(answer.target, offer) for answer in answers for offer in answer.value]
        found.sort(key=lambda item: (item[1].fits(count) is False, selector.rank(item[1][0])))
        fits = {offer.fits(count) for _, offer in found}
        if not fits - {False}:
            self.exit_code = 1
            self.note("The job fits none of these now." if found else selectors.NO_MATCH)
        over = (offer.allowed.reason for _, offer in found if not offer.allowed.covers(count))
        for reason in dict.fromkeys(over):
            self.note(f"Quota is the limit. {reason}")
        if None in fits:
            self.note("Where 'fits' has no value, the cloud does not tell what is free.")

        rows = []
        for target, offer in found:
            room = (offer.room, offer.fits(count), offer.allowed.servers)
            rows.append((str(target), *_row(offer.gpu_flavor), *room))
        first = 0 if args.clouds or args.regions else 1
        columns = ("cloud", *_COLUMNS, "available", "fits", "quota_allows")
        return columns[first:], [row[first:] for row in rows]
