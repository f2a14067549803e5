"""Which slices a GPU can be cut into."""

from __future__ import annotations

import re
from typing import Iterable, Mapping

from nvlink_sched.model import facts, slices
from nvlink_sched.model.topology import VENDORS, GpuSpec
from nvlink_sched.topology.hardware import gpu_products

_COMPUTE_PARTS = 7
_NAMES_ROUND_UP_BY = 1.05
"""A MIG profile's name rounds its memory up: a 94 GB H100 holds four of ``1g.24gb``."""

_GRAPHICS = "+gfx"
_ATTRIBUTE_BY_SUFFIX = {"me": "+me", "nome": "-me", "meall": "+me.all", "gfx": _GRAPHICS}
_ONE_ON_A_GPU = ("+me", "+me.all")
_MIG_TYPE = re.compile(f"-([1-7])-([1-9][0-9]{{0,2}})([abcq])({'|'.join(_ATTRIBUTE_BY_SUFFIX)})?$")
_SHARED_TYPE = re.compile(f"-({slices.SHARED_PROFILE})$")


def _sevenths(eighth: int, quarter: int, half: int, whole: int) -> dict[str, int]:
    """The profiles of a GPU with seven parts of compute and eight of memory, by sizes in GB."""
    return {
        f"1g.{eighth}gb": 7,
        f"1g.{eighth}gb+me": 1,
        f"1g.{quarter}gb": 4,
        f"2g.{quarter}gb": 3,
        f"3g.{half}gb": 2,
        f"4g.{half}gb": 1,
        f"7g.{whole}gb": 1,
    }


_CHECKED_ON_OPENING = {
    **dict.fromkeys(("a100-40gb", "a100-pcie-40gb"), _sevenths(5, 10, 20, 40)),
    **dict.fromkeys(
        ("a100-80gb", "a100-pcie-80gb", "h100", "h100-pcie"), _sevenths(10, 20, 40, 80)
    ),
    **dict.fromkeys(("h200", "h200-nvl"), _sevenths(18, 35, 71, 141)),
    "b200": _sevenths(23, 45, 90, 180),
}
"""The products whose profiles format version 3 of the topology file has always checked.

Add no product here: a stored file that gives it a wrong profile would no longer open.
"""
_MOST_BY_PRODUCT = {
    **_CHECKED_ON_OPENING,
    "a30": {"1g.6gb": 4, "1g.6gb+me": 1, "2g.12gb": 2, "2g.12gb+me": 1, "4g.24gb": 1},
    "rtx-pro-6000-server": {
        **dict.fromkeys(("1g.24gb", "1g.24gb+gfx", "1g.24gb-me"), 4),
        **dict.fromkeys(("2g.48gb", "2g.48gb+gfx", "2g.48gb-me"), 2),
        **dict.fromkeys(("1g.24gb+me", "1g.24gb+me.all", "2g.48gb+me.all"), 1),
        **dict.fromkeys(("4g.96gb", "4g.96gb+gfx"), 1),
    },
}
_PRODUCTS_BY_GIB = {
    16: ("t4", "v100-16gb", "v100-pcie-16gb"),
    24: ("a10", "a30", "l4"),
    32: ("v100-32gb", "v100-pcie-32gb"),
    40: ("a100-40gb", "a100-pcie-40gb", "a800-40gb"),
    48: ("a40", "l40", "l40s", "rtx-a6000"),
    80: (
        *("a100-80gb", "a100-pcie-80gb", "a800-80gb", "a800-pcie-80gb"),
        *("h100", "h100-pcie", "h800", "h800-pcie"),
    ),
    94: ("h100-94gb", "h100-nvl", "h800-nvl"),
    96: ("gh200", "h100-96gb", "h20", "rtx-pro-6000-server"),
    141: ("h200", "h200-nvl"),
    180: ("b200",),
}
"""Memory as it is sold, for a GPU whose ``memory_mib`` the topology does not give."""
_ARCHITECTURES_WITHOUT_MIG = ("pascal", "volta", "turing", "ada")
_PRODUCTS_WITHOUT_MIG = ("a10", "a40", "rtx-a6000")


def of_vgpu_type(name: str, instances: Iterable[str] = ()) -> str | None:
    """The profile that a name such as ``NVIDIA H100XM-1-10C`` or ``NVIDIA L40S-12Q`` stands for.

    Two numbers in a name mean that the type runs on MIG, but the name does not fully say on which
    instance: ``DC-1-24Q`` fills a ``1g.24gb+gfx``, and two of ``DC-1-12Q`` share one.

    :param instances: the MIG profiles to choose from. If the type runs on none of them, the result
        is the instance that it would fill.
    """
    match = _MIG_TYPE.search(name.lower())
    if not match:
        shared = _SHARED_TYPE.search(name.lower())
        return shared[1] if shared else None
    parts, gib, series, suffix = match[1], int(match[2]), match[3], match[4]
    if suffix:
        attributes = [_ATTRIBUTE_BY_SUFFIX[suffix]]
    elif series == "c":
        # Only the types for `+me` are known always to have names of their own.
        attributes = ["", _GRAPHICS, "-me", "+me.all"]
    else:
        attributes = [_GRAPHICS]  # The other series drive displays.
    able = [
        (slices.memory_gib(each), attributes.index(_attribute(each)), each)
        for each in instances
        if each.startswith(f"{parts}g.")
        and slices.is_mig(each)
        and _attribute(each) in attributes
        and slices.memory_gib(each) >= gib
    ]
    if not able:
        return f"{parts}g.{gib}gb{attributes[0]}"
    instance_gib, _, instance = min(able)
    return instance if instance_gib == gib else f"{instance}/{gib}{series}"


def _attribute(mig_profile: str) -> str:
    return mig_profile.partition("gb")[2]


def _product(gpu: GpuSpec) -> gpu_products.Product:
    return gpu_products.identify(gpu.vendor_id, gpu.product_id)


def mig_profiles(gpu: GpuSpec) -> Mapping[str, int] | None:
    """The most of each MIG profile; None for a product whose profiles are not known."""
    product = _product(gpu)
    if product.architecture in _ARCHITECTURES_WITHOUT_MIG or product.model in _PRODUCTS_WITHOUT_MIG:
        return {}
    return _MOST_BY_PRODUCT.get(product.model)


def _memory_gib(gpu: GpuSpec) -> int | None:
    if gpu.memory_mib is not None:
        return facts.nominal_gib(gpu.memory_mib)
    name = _product(gpu).model
    return next((gib for gib, names in _PRODUCTS_BY_GIB.items() if name in names), None)


def most(gpu: GpuSpec, profile: str, listed: Mapping[str, int] | None = None) -> int | None:
    """How many slices of a profile a GPU holds; None where that is not known.

    :param listed: the most of each MIG profile, as the GPU's driver lists them.
    """
    if instance := slices.mig_profile(profile):
        instances = (listed or mig_profiles(gpu) or {}).get(instance)
        count = None if instances is None else instances * slices.on_an_instance(profile)
    else:
        memory = _memory_gib(gpu)
        count = None if memory is None else memory // slices.memory_gib(profile)
    return None if count is None else min(count, slices.MAX_ON_A_GPU)


def _upper_bound(gpu: GpuSpec, profile: str) -> int:
    """As ``most``, but where that is not known, a number that no such GPU exceeds."""
    known, instance = most(gpu, profile), slices.mig_profile(profile)
    if known is not None:
        return known
    if instance is None:
        return slices.MAX_ON_A_GPU
    instances = 1 if _attribute(instance) in _ONE_ON_A_GPU else _COMPUTE_PARTS // int(instance[0])
    if memory := _memory_gib(gpu):
        instances = min(instances, int(memory * _NAMES_ROUND_UP_BY / slices.memory_gib(instance)))
    return min(instances * slices.on_an_instance(profile), slices.MAX_ON_A_GPU)


def why_not(gpu: GpuSpec, profile: str) -> str | None:
    """Why a GPU cannot have a profile at all, as the end of a sentence about the GPU."""
    if found := _why_never_sliced(gpu):
        return found
    instance = slices.mig_profile(profile)
    known = mig_profiles(gpu) if instance else None
    if known is not None and not known:
        return "has no MIG. Share it with a time-sliced profile, such as 4q."
    if known and instance not in known:
        return f"has no MIG profile {instance}. It has {', '.join(known)}."
    if instance and instance != profile:
        # NVIDIA brought time-slicing within an instance together with graphics on MIG.
        if known and _GRAPHICS not in map(_attribute, known):
            return f"cannot share a MIG instance between servers. Use {instance} by itself."
        if slices.on_an_instance(profile) < 2:
            return f"has no room for two slices in one {instance}. Use {instance} by itself."
    if _upper_bound(gpu, profile) == 0:
        return f"has too little memory for {profile}."
    return None


def _why_never_sliced(gpu: GpuSpec) -> str | None:
    if VENDORS.get(gpu.vendor_id) != "nvidia" or gpu.device_type == "type-VF":
        return "is not a whole GPU of NVIDIA's, and only those can be sliced."
    return None


def problem(gpu: GpuSpec, slicing: slices.Slicing) -> str | None:
    """Why a layout is impossible, as the end of a sentence about the GPU."""
    profile, count = slicing.profile, slicing.count
    if found := why_not(gpu, profile):
        return found
    if count > (limit := _upper_bound(gpu, profile)):
        return f"holds at most {limit} of {profile}, not {count}."
    if found := _problem_of_functions(gpu, slicing):
        return found
    offered = most(gpu, profile)
    if slicing.first_vf is None and offered and count != offered:
        return f"has no first_vf, so Nova offers all {offered} of {profile}, not {count}."
    return None


def _problem_of_functions(gpu: GpuSpec, slicing: slices.Slicing) -> str | None:
    if slicing.first_vf is None:
        if slicing.form == slices.VF or slicing.is_mig:
            return "needs first_vf, the address of its first virtual function."
    elif gpu.device_type != "type-PF":
        return "has no SR-IOV by its device_type. Give it form: mdev, and no first_vf."
    elif any(vf <= gpu.address or vf[:8] != gpu.address[:8] for vf in slicing.vfs):
        return f"has its virtual functions after it on its own bus, so not from {slicing.first_vf}."
    return None


def problem_on_opening(gpu: GpuSpec, slicing: slices.Slicing) -> str | None:
    """As ``problem``, but without the product facts that were added after files were stored.

    A stored file must still open, if only so that ``topology slice`` can correct it.
    """
    if slicing.is_mig:
        is_checked = _product(gpu).model in _CHECKED_ON_OPENING or mig_profiles(gpu) == {}
    else:
        is_checked = gpu.memory_mib is not None
    if is_checked or slicing.count > slices.MAX_ON_A_GPU:
        return problem(gpu, slicing)
    return _why_never_sliced(gpu) or _problem_of_functions(gpu, slicing)
