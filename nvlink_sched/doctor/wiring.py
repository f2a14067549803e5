"""Compare the traits on a host's GPUs and NICs with what its kind says they should be."""

from __future__ import annotations

from typing import AbstractSet, Iterator, Mapping

from nvlink_sched.files.lists import listed
from nvlink_sched.model import traits
from nvlink_sched.model.topology import HostKind

ByAddress = Mapping[str, AbstractSet[str]]

_POSITIONS = (traits.CLIQUE, traits.NUMA)
_FACTS = (traits.MODEL, traits.VENDOR, traits.ARCHITECTURE, traits.MEMORY_MIB, traits.ROSTER)


def differences(kind: HostKind, host: str, actual: ByAddress) -> list[str]:
    """Only for the GPUs and NICs in ``actual``.

    Groups and rails may be numbered otherwise, and facts about the model may be left out.
    """
    gpus = {gpu.address: kind.gpu_traits(gpu, host) for gpu in kind.gpus}
    nics = {nic.address: nic.placement_traits for nic in kind.nics}
    wanted = {
        address: frozenset(own) for address, own in {**gpus, **nics}.items() if address in actual
    }
    if wanted == actual:
        return []
    bare = [each for each in gpus if each in actual and traits.MANAGED not in actual[each]]
    if bare:
        return [f"{traits.MANAGED} is not on {listed(bare)}"]
    have, want = _groups(actual), _groups(wanted)
    return [
        *(f"the {what} on {listed(members)} is missing" for what, members in sorted(want - have)),
        *(f"there is no {what} on {listed(members)}" for what, members in sorted(have - want)),
        *dict.fromkeys(_wrong_facts(wanted, actual)),
    ]


def _groups(by_address: ByAddress) -> set[tuple[str, tuple[str, ...]]]:
    """Each set, mesh and rail, with the addresses of its members."""
    members: dict[str, list[str]] = {}
    for address in sorted(by_address):
        for trait in by_address[address]:
            if traits.claims_a_group(trait) or trait.startswith(traits.RAIL):
                members.setdefault(trait, []).append(address)
    return {(_what(trait), tuple(addresses)) for trait, addresses in members.items()}


def _what(trait: str) -> str:
    if trait.startswith(traits.RAIL):
        return "rail"
    size = traits.set_size(trait)
    return f"set of {size}" if size else "mesh" if traits.is_mesh(trait) else "malformed group"


def _wrong_facts(wanted: ByAddress, actual: ByAddress) -> Iterator[str]:
    for address, expected in wanted.items():
        if (traits.WHOLE in expected) != (traits.WHOLE in actual[address]):
            yield f"{traits.WHOLE} should be {'present' if traits.WHOLE in expected else 'absent'}"
        for prefix in (*_POSITIONS, *_FACTS):
            have, want = (traits.facts(prefix, each) for each in (actual[address], expected))
            if have != want and (prefix in _POSITIONS or (have and want)):
                yield f"{prefix}* should be {listed(want) or 'absent'}"
