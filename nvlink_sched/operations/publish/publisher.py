"""Carry out the plan of ``flavor publish``."""

from __future__ import annotations

import contextlib
import dataclasses
import uuid
from typing import Any, Iterator, Sequence
from urllib import parse

from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import connection, host_traits, writes
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.fleet.snapshot import Aggregate, Flavor
from nvlink_sched.model import published, specs
from nvlink_sched.operations.publish import guest, plan


class Publisher:
    def __init__(self, cloud: Connection) -> None:
        self._cloud = cloud

    def custom_traits(self) -> frozenset[str]:
        listed = Calls(self._cloud).get("placement", "/traits", name="startswith:CUSTOM_")
        return frozenset(listed["traits"])

    def apply(self, steps: Sequence[plan.Step]) -> Iterator[plan.Step]:
        """Yields each step once it is done."""
        for step in steps:
            if step.action not in plan.IDLE and isinstance(step.want, Flavor):
                self._check_specs(step.want)
        for step in steps:
            if step.action not in plan.IDLE:
                change: Any = {
                    "trait": self._trait,
                    "host trait": self._host_trait,
                    "aggregate": self._aggregate,
                    "flavor": self._flavor,
                }[step.kind]
                if step.action == "replace":
                    change(step.have, None)
                    change(None, step.want)
                else:
                    change(step.have, step.want)
            yield step

    def _check_specs(self, flavor: Flavor) -> None:
        """Nova validates specs before it looks the flavor up, so a made-up id is a dry run.

        Nova validates from microversion 2.86 on, and the SDK's flavor calls use an earlier version.
        That helps: the validator rejects the address specs that Nova's own driver reads.
        """
        known = {k: v for k, v in flavor.extra_specs.items() if k not in guest.ADDRESS_SPECS}
        path = f"/flavors/{uuid.uuid4()}/os-extra_specs"
        try:
            with contextlib.suppress(sdk.NotFoundException):
                writes.send(self._cloud, "compute", "POST", path, {"extra_specs": known})
        except sdk.BadRequestException as error:
            raise exceptions.Error(
                f"Nova refuses the extra specs of {flavor.name}, so nothing was changed: "
                f"{connection.detail(error)}"
            ) from error

    def _trait(self, have: None, want: str) -> None:
        host_traits.create(self._cloud, [want])

    def _host_trait(self, have: plan.HostTrait | None, want: plan.HostTrait | None) -> None:
        if have:
            host_traits.change(self._cloud, have.host.id, remove=[have.trait])
        if want:
            host_traits.change(self._cloud, want.host.id, add=[want.trait])

    def _aggregate(self, have: Aggregate | None, want: Aggregate | None) -> None:
        name = next(filter(None, (have, want))).name
        nova: Any = self._cloud.compute
        aggregate = nova.get_aggregate(have.id) if have else nova.create_aggregate(name=name)
        old, new = (set(each.hosts if each else ()) for each in (have, want))
        if want is not None:
            aggregate.set_metadata(nova, metadata=dict(want.metadata))
        for host in sorted(old - new):
            nova.remove_host_from_aggregate(aggregate, host)
        for host in sorted(new - old):
            nova.add_host_to_aggregate(aggregate, host)
        if want is None:
            nova.delete_aggregate(aggregate)

    def _flavor(self, have: Flavor | None, want: Flavor | None) -> None:
        flavor_id = next(filter(None, (have, want))).id
        nova: Any = self._cloud.compute
        if want is None:
            nova.delete_flavor(flavor_id)
            return
        have = have or self._create(want)
        if unwanted := sorted(set(have.extra_specs) - set(want.extra_specs)):
            nova.create_flavor_extra_specs(flavor_id, {specs.OWNER: published.UNFINISHED})
        for key in unwanted:
            nova.delete_flavor_extra_specs_property(flavor_id, parse.quote(key, safe=""))
        if have.extra_specs != want.extra_specs:
            nova.create_flavor_extra_specs(flavor_id, dict(want.extra_specs))
        if have.description != want.description:
            nova.update_flavor(nova.get_flavor(flavor_id), description=want.description)
        for project in sorted(set(have.projects) - set(want.projects)):
            nova.flavor_remove_tenant_access(flavor_id, project)
        for project in sorted(set(want.projects) - set(have.projects)):
            nova.flavor_add_tenant_access(flavor_id, project)

    def _create(self, flavor: Flavor) -> Flavor:
        nova: Any = self._cloud.compute
        nova.create_flavor(
            id=flavor.id,
            name=flavor.name,
            description=flavor.description,
            vcpus=flavor.vcpus,
            ram=flavor.ram_mib,
            disk=flavor.disk_gib,
            is_public=flavor.public,
        )
        return dataclasses.replace(flavor, extra_specs={}, projects=())
