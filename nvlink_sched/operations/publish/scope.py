"""Limit the plan of a run whose flags name only some models, or only hosts, to what they name."""

from __future__ import annotations

import dataclasses
from typing import Callable, Sequence

from nvlink_sched.fleet import fleet, processors
from nvlink_sched.fleet.snapshot import Flavor, Snapshot
from nvlink_sched.model import facts, specs
from nvlink_sched.operations.publish import export, isolation, plan
from nvlink_sched.operations.publish.catalog import Catalog

InScope = Callable[[plan.Step], bool]


def everything(_step: plan.Step) -> bool:
    return True


def of_models(snapshot: Snapshot, named: Sequence[str]) -> InScope:
    """What the run asks for, and the other flavors of the models that it names."""
    known = fleet.model_classes(snapshot)
    models = {model for name in named for model in facts.models_named(name, known)}

    def in_scope(step: plan.Step) -> bool:
        have = step.have
        model = have.extra_specs.get(specs.MODEL) if isinstance(have, Flavor) else None
        return step.want is not None or model in models

    return in_scope


def of_hosts(
    snapshot: Snapshot, wanted: Catalog, known: processors.ByHost
) -> tuple[Catalog, InScope]:
    """The cloud's own catalog with the wanted hosts, and a scope of the projects that are named.

    A project's flavors then match the shared flavors. Released hosts also get the shared flavors
    that no other host could serve. A cloud without published flavors gets the default flavors.
    """
    if not any(specs.OWNER in flavor.extra_specs for flavor in snapshot.flavors):
        return wanted, everything
    entries = export.describe(snapshot, known).catalog.entries if wanted.dedicated else ()
    released = not all(wanted.dedicated.values())

    def in_scope(step: plan.Step) -> bool:
        flavor = step.want or step.have
        owner = isolation.owner(flavor) if isinstance(flavor, Flavor) else None
        is_missing = step.have is None or (isinstance(step.have, Flavor) and step.have.is_half_made)
        return owner in wanted.dedicated if owner else released and is_missing and bool(step.want)

    return dataclasses.replace(wanted, entries=entries), in_scope
