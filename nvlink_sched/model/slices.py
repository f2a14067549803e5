"""Slices: parts of a GPU that go to servers through NVIDIA's vGPU driver.

The slices of one profile are a model of their own, such as ``h100-1g-10gb``, with its own resource
class. So whatever counts GPUs by model counts slices too, and never takes one for a GPU.

Nova reports them in one of two forms. As virtual functions, a GPU is one provider with a unit for
each slice. As mediated devices, each virtual function is a provider. In both, the providers of one
GPU have the same card trait, and the roster gives that card's address.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from typing import NamedTuple

from nvlink_sched.model import roster, traits

VF, MDEV = FORMS = ("vf", "mdev")
MAX_ON_A_GPU = 32

MIG_PROFILE = r"([1-7])g\.([1-9][0-9]{0,2})gb(\+[a-z]{1,5}(?:\.all)?|-me)?"
"""As NVIDIA's driver names a MIG instance: its parts of compute, its memory and an attribute."""
SHARED_PROFILE = "([1-9][0-9]{0,2})[abcq][0-9]?"
"""The end of a time-sliced vGPU type's name, which is its memory in GiB and its series."""
PROFILE = f"{MIG_PROFILE}|{SHARED_PROFILE}|{MIG_PROFILE}/{SHARED_PROFILE}"
"""The last form, such as ``1g.24gb+gfx/12q``, is for vGPUs that share a MIG instance."""

_SHARED = "shared"
_MIG_NAME = "[1-7]g-[0-9]+gb(?:-[a-z]+(?:-all)?)?"
_SHARED_NAME = f"{_SHARED}-{SHARED_PROFILE}"
_MODEL = re.compile(f"(.+?)-({_MIG_NAME}|{_SHARED_NAME}|{_MIG_NAME}-{_SHARED_NAME})")
_UNIT = "#"


@dataclasses.dataclass(frozen=True)
class Slicing:
    """How one GPU is cut up."""

    profile: str
    count: int
    vgpu_type: int
    """The number by which NVIDIA's driver knows the vGPU type."""
    form: str = VF
    first_vf: str | None = None
    """The slices are on consecutive virtual functions. None for a GPU that has none."""

    @property
    def is_mig(self) -> bool:
        return self.mig_profile is not None

    @property
    def mig_profile(self) -> str | None:
        return mig_profile(self.profile)

    @property
    def mig_instances(self) -> int:
        """How many MIG instances its slices need."""
        return math.ceil(self.count / on_an_instance(self.profile)) if self.is_mig else 0

    @property
    def mdev_type(self) -> str:
        return f"nvidia-{self.vgpu_type}"

    @property
    def vfs(self) -> list[str]:
        first = self.first_vf
        return [function_after(first, step) for step in range(self.count)] if first else []

    def model(self, of: str) -> str:
        parts = [of]
        if instance := self.mig_profile:
            # `+me` becomes `-me` here, so the opposite attribute takes NVIDIA's other name for it.
            parts.append(re.sub("[.+]", "-", instance.replace("-me", "-nome")))
        if share := shared_profile(self.profile):
            parts += [_SHARED, share]
        return "-".join(parts)


class Name(NamedTuple):
    """What the name of a slice's model says."""

    of: str
    """The GPU's model."""
    label: str
    """Such as ``1g.10gb`` or ``shared.12q``."""

    @property
    def is_shared(self) -> bool:
        return _SHARED in self.label.split(".")

    @property
    def is_mig(self) -> bool:
        return not self.label.startswith(_SHARED)


def mig_profile(profile: str) -> str | None:
    """The profile of the MIG instance that a slice runs on, if it runs on one."""
    instance = profile.partition("/")[0]
    return instance if re.fullmatch(MIG_PROFILE, instance) else None


def shared_profile(profile: str) -> str | None:
    """The time-sliced part of a profile, if it has one."""
    share = profile.rpartition("/")[2]
    return share if re.fullmatch(SHARED_PROFILE, share) else None


def is_mig(profile: str) -> bool:
    return mig_profile(profile) is not None


def memory_gib(profile: str) -> int:
    share = shared_profile(profile)
    return int(re.findall("[0-9]+", share)[0] if share else re.findall("[0-9]+", profile)[1])


def on_an_instance(profile: str) -> int:
    """How many slices one MIG instance of a profile holds."""
    return memory_gib(mig_profile(profile) or profile) // memory_gib(profile)


def card_of(address: str) -> str:
    """What the addresses of a GPU and its virtual functions, which fill its bus, have in common."""
    bus = address.rpartition(":")[0]
    # Unrelated devices share only a root bus.
    return address.rpartition(".")[0] if bus.endswith(":00") else bus


def function_after(address: str, steps: int) -> str:
    """A PCI bus numbers its functions in a row: 00.7 is followed by 01.0."""
    domain, bus, slot, function = (int(part, 16) for part in re.split("[:.]", address))
    number = (bus << 8 | slot << 3 | function) + steps
    return f"{domain:04x}:{number >> 8:02x}:{number >> 3 & 31:02x}.{number & 7}"


@functools.lru_cache(maxsize=256)
def name_of(model: str) -> Name | None:
    """None for the model of a whole GPU."""
    match = _MODEL.fullmatch(model)
    return Name(match[1], match[2].replace("-", ".")) if match else None


def gpu_model(model: str) -> str:
    """The model of the GPU that a slice is part of, or that of a whole GPU."""
    name = name_of(model)
    return name.of if name else model


def noun(model: str) -> str:
    return "slice" if name_of(model) else "GPU"


@functools.lru_cache(maxsize=4096)
def on_its_gpu(own_traits: frozenset[str]) -> int:
    """How many slices a provider's GPU is cut into; 0 for any other device."""
    return traits.numbered(traits.SLICES, own_traits) or 0


@functools.lru_cache(maxsize=4096)
def gpu_address(own_traits: frozenset[str]) -> str | None:
    """The address of a slice's GPU; None for any other device."""
    number = traits.numbered(traits.CARD, own_traits) if on_its_gpu(own_traits) else None
    listed = roster.numbers([own_traits]).items()
    return next((address for address, each in listed if each == number), None)


def has_vanished(own_traits: frozenset[str], capacity: int) -> bool:
    """The compute part reserves the whole provider of mediated slices that libvirt has lost."""
    return not capacity and traits.MEDIATED in own_traits


def unit_id(provider: str, number: int) -> str:
    """The id of one of a provider's slices. Placement only counts them, so the number is ours."""
    return f"{provider}{_UNIT}{number}" if number else provider


def provider_of(unit: str) -> str:
    return unit.partition(_UNIT)[0]
