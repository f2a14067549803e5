"""What becomes of the flavors that a cloud has for its GPUs."""

from __future__ import annotations

import collections
from typing import Iterator, Mapping, NamedTuple, Sequence

from nvlink_sched.doctor.adopt.classes import Member
from nvlink_sched.doctor.evidence import Evidence
from nvlink_sched.fleet.snapshot import Flavor, Host
from nvlink_sched.novaconf.entries import Entry


class Fate(NamedTuple):
    alias: str = ""
    """The alias spec that it needs in place of its own."""
    refused: bool = False


def fates(
    evidence: Evidence, members: Sequence[Member], ready: Sequence[Host]
) -> Iterator[tuple[Flavor, Fate]]:
    """``ready`` are the hosts that the plan converts, as they will be."""
    assert evidence.snapshot and evidence.topology
    models = evidence.topology.models
    model_of = {
        device.resource_class: gpu.model for m in members for gpu, device in m.reported.items()
    }
    model_of.update((gpu.placement_class, model) for model, gpu in models.items())
    aliases: Mapping[str, Entry] = evidence.running("api")[0].alias_by_name
    unreported = any(not member.reported for member in members)

    for flavor in evidence.snapshot.flavors:
        counts: dict[str, int] = collections.Counter()
        asked = collections.defaultdict(list)
        others = []
        for name, count in flavor.aliases.items():
            model = model_of.get(aliases[name].alias_class) if name in aliases else None
            if model and count > 0:
                counts[model] += count
                asked[model].append(aliases[name])
            else:
                others.append(f"{name}:{count}")
        hosts = {
            model: [h for h in ready if models[model].placement_class in h.inventory.managed_groups]
            for model in counts
        }
        if counts and unreported:
            yield flavor, Fate()
        # While all of a model's hosts wait, its flavors must stay as they are.
        elif counts and all(hosts.values()):
            wanted = [(hosts[m], models[m].placement_class, n, asked[m]) for m, n in counts.items()]
            if all(_fits(*each) for each in wanted):
                yield flavor, Fate()
            elif all(_fits(*each[:3], ()) for each in wanted):
                yield flavor, Fate(",".join([*(f"{m}:{n}" for m, n in counts.items()), *others]))
            else:
                yield flavor, Fate(refused=True)


def _fits(found: Sequence[Host], name: str, count: int, aliases: Sequence[Entry]) -> bool:
    """Whether some empty host has a group of ``count`` that these aliases can take."""
    if any(alias.alias_class != name for alias in aliases):
        return False
    for host in found:
        groups = host.inventory.managed_groups[name]
        usable = [
            gpu.id
            for gpu in groups.gpus
            if not aliases or any(a.traits <= gpu.traits for a in aliases)
        ]
        if count in groups.sizes(usable):
            return True
    return False
