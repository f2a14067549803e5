"""Every trait and resource class name of this project, built and parsed in one place."""

from __future__ import annotations

import base64
import binascii
import functools
import re
from typing import Iterable

MANAGED = "CUSTOM_NVLINK"
"""On a GPU: this project places it."""

INTERLOCK = "CUSTOM_NVLINK_SCHEDULER"
"""Required by published flavors and on no provider, so that plain Nova refuses them."""

PINNED_MOVES = "CUSTOM_NVLINK_PINNED_MOVES"
"""On a GPU: its host runs our compute part, so a move gets the GPUs it was allocated."""

WHOLE = "CUSTOM_NVLINK_WHOLE"
"""On a GPU: it is offered only in one of its sets, never alone."""

SLICES = "CUSTOM_NVLINK_SLICES_"
"""On a provider of slices: how many its GPU is cut into."""

MEDIATED = "CUSTOM_NVLINK_MEDIATED"
"""On a provider of slices: they are mediated devices, which no PCI alias can ask for."""

DISABLED = "COMPUTE_STATUS_DISABLED"
"""Nova puts this on the root provider of a host whose service is disabled."""
SET = "CUSTOM_NVLINK_SET_"
MESH = "CUSTOM_NVLINK_MESH_"
CLIQUE = "CUSTOM_NVLINK_CLIQUE_"
CORDON = "CUSTOM_NVLINK_CORDON_"
HOLD = "CUSTOM_NVLINK_HOLD_"
WINDOW = "CUSTOM_NVLINK_WINDOW_"
PROJECT = "CUSTOM_NVLINK_PROJECT_"

# Where a device sits in its host. The numbers mean nothing across hosts.
RAIL = "CUSTOM_NVLINK_RAIL_"
"""On the GPUs and NICs under one PCIe switch."""
CARD = "CUSTOM_NVLINK_CARD_"
"""On a GPU and the other functions of its card that a PCI alias offers, or on a GPU's slices."""
NUMA = "CUSTOM_NVLINK_NUMA_"
"""On a GPU or a NIC. Placement knows nothing else of NUMA nodes."""

# Facts about a GPU. Selectors read them; no placement depends on them.
MODEL = "CUSTOM_NVLINK_MODEL_"
VENDOR = "CUSTOM_NVLINK_VENDOR_"
ARCHITECTURE = "CUSTOM_NVLINK_ARCH_"
MEMORY_MIB = "CUSTOM_NVLINK_MEMORY_MIB_"

ROSTER = "CUSTOM_NVLINK_ROSTER_"
"""On a GPU: all those of its model that its host should have. See ``roster``."""

MAX_TEXT_BYTES = 120
"""The free text that fits in a trait's 255 characters, beside a prefix."""

_CLASS = "CUSTOM_GPU_"
_NIC_CLASS = "CUSTOM_NIC_"
_NUMBER = "(0|[1-9][0-9]{0,5})"
_SET = re.compile(f"{SET}([1-9][0-9]{{0,2}})_{_NUMBER}")
_MESH = re.compile(f"{MESH}{_NUMBER}")
_CORDON = re.compile(f"{CORDON}([0-9A-F]{{4,8}})_([0-9A-F]{{2}})_([0-9A-F]{{2}})_([0-7])")


def _encode(text: str) -> str:
    return re.sub("[^A-Z0-9]", "_", text.upper())


def _decode(text: str) -> str:
    return text.lower().replace("_", "-")


def encode_text(text: str) -> str:
    """Placement stores no text, so a reason becomes part of a trait's name, in base 32."""
    return base64.b32encode(text.encode(errors="replace")[:MAX_TEXT_BYTES]).decode().rstrip("=")


def decode_text(encoded: str) -> str | None:
    """None for what ``encode_text`` did not write."""
    try:
        return base64.b32decode(encoded + "=" * (-len(encoded) % 8)).decode(errors="ignore")
    except binascii.Error:
        return None


def set_trait(size: int, number: int) -> str:
    return f"{SET}{size}_{number}"


def mesh_trait(number: int) -> str:
    return f"{MESH}{number}"


def set_size(trait: str) -> int | None:
    """The size that a well-formed set trait states."""
    match = _SET.fullmatch(trait)
    return int(match[1]) if match else None


def is_mesh(trait: str) -> bool:
    return _MESH.fullmatch(trait) is not None


def claims_a_group(trait: str) -> bool:
    """Whether a trait is meant to name a set or a mesh, well-formed or not."""
    return (trait + "_").startswith((SET, MESH))


def fact(prefix: str, value: object) -> str:
    """The trait for a clique or a fact: ``fact(MODEL, "a100-80gb")``."""
    return prefix + _encode(str(value))


def facts(prefix: str, traits: Iterable[str]) -> list[str]:
    """The values that ``fact`` wrote under a prefix, in lower case with hyphens."""
    return sorted(_decode(trait[len(prefix) :]) for trait in traits if trait.startswith(prefix))


def numbered(prefix: str, traits: Iterable[str]) -> int | None:
    """The one number that ``fact`` wrote under a prefix; None where there is not exactly one."""
    values = facts(prefix, traits)
    return int(values[0]) if len(values) == 1 and values[0].isdecimal() else None


@functools.lru_cache(maxsize=4096)
def places(traits: frozenset[str]) -> tuple[str, ...]:
    """The traits that name a device's card and rail, the card first."""
    return tuple(sorted(trait for trait in traits if trait.startswith((CARD, RAIL))))


def rail(traits: frozenset[str]) -> str | None:
    return next((place for place in places(traits) if place.startswith(RAIL)), None)


def tie(traits: frozenset[str]) -> str | None:
    """The card, or else the rail, whose GPUs a device must go with."""
    return next(iter(places(traits)), None)


def cordon_trait(address: str) -> str:
    """The trait that takes one GPU out of service.

    It goes on the host's root provider: nova-compute wipes a GPU provider's traits, and
    deletes that provider when the GPU vanishes.
    """
    return CORDON + _encode(address)


def cordoned(root_traits: Iterable[str]) -> frozenset[str]:
    """The lower-case PCI addresses that a root provider's traits take out of service."""
    matches = (_CORDON.fullmatch(trait) for trait in root_traits if trait.startswith(CORDON))
    return frozenset("{}:{}:{}.{}".format(*match.groups()).lower() for match in matches if match)


def provider_address(provider_name: str) -> str:
    """The lower-case PCI address in the name that Nova gives a device's provider."""
    return provider_name.rpartition("_")[2].lower()


def resource_class(model: str) -> str:
    return _CLASS + _encode(model)


def nic_class(model: str) -> str:
    return _NIC_CLASS + _encode(model)


def model_name(resource_class: str, traits: Iterable[str] = ()) -> str:
    """What people call a GPU: its model trait, else what its class suggests."""
    for model in facts(MODEL, traits):
        return model
    for prefix in (_CLASS, "CUSTOM_"):
        if resource_class.startswith(prefix):
            return _decode(resource_class[len(prefix) :])
    return _decode(resource_class)
