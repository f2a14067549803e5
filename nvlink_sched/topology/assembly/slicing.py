"""How a GPU is sliced, from what a survey saw and what the operator asks for."""

from __future__ import annotations

import dataclasses

from nvlink_sched import exceptions
from nvlink_sched.model import slices
from nvlink_sched.model.topology import GpuSpec
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.hardware import slice_profiles

_TYPES = "`mdevctl types`, or of `cat nvidia/creatable_vgpu_types` in a virtual function's folder"


@dataclasses.dataclass(frozen=True)
class Wish:
    """What the operator asks for. A field that is None comes from the survey or the product."""

    profile: str
    count: int | None = None
    vgpu_type: int | None = None
    form: str | None = None
    vf_offset: int | None = None


class _MissingInput(exceptions.Error):
    """No input gives something that the topology file needs."""


def as_found(gpu: GpuSpec, survey: surveys.Survey) -> GpuSpec:
    """The GPU with the slices that the survey shows on it, if there are any."""
    instances = survey.mig_instances.get(gpu.index, [])
    current = [each for each in _types(gpu, survey) if each.is_current]
    if not instances and not current:
        return gpu
    for place, what in (*instances, *((each.place, str(each.number)) for each in current)):
        first = instances[0][1] if slices.is_mig(what) else str(current[0].number)
        if what != first:
            raise place.error(
                f"GPU {gpu.index} has slices of both {first} and {what}, and Nova takes one "
                "profile a GPU. Make them all of one."
            )
    number = current[0].number if current else None
    try:
        profile = _profile_found(gpu, [what for _, what in instances], number, survey)
        count = len(current) or len(instances) * slices.on_an_instance(profile)
        found = _with_slices(gpu, Wish(profile, count, number), survey)
    except _MissingInput as error:
        survey.warn(f"{error} It is written as whole: slice it with `topology slice`.")
        return gpu
    assert found.slicing
    if current and [each.address for each in current] != found.slicing.vfs:
        raise current[0].place.error(
            f"GPU {gpu.index}'s slices are not on its first {len(current)} virtual functions. "
            "Make them there, as `config render --format slices` does."
        )
    return found


def _profile_found(
    gpu: GpuSpec, instances: list[str], number: int | None, survey: surveys.Survey
) -> str:
    """:param instances: the profile of each of the GPU's MIG instances, which are all alike.
    :param number: the vGPU type that its virtual functions have now, if they have one.
    """
    named = _profile_of_type(gpu, number, instances[0] if instances else None, survey)
    if not instances:
        if not named:
            raise _MissingInput(f"No input names GPU {gpu.index}'s vGPU type {number}.")
        return named
    if named and slices.mig_profile(named) == instances[0]:
        return named
    if sum(each.is_current for each in _types(gpu, survey)) > len(instances):
        raise _MissingInput(
            f"Several vGPUs share each {instances[0]} of GPU {gpu.index}, and no input names "
            f"their type {number}."
        )
    return instances[0]


def _profile_of_name(gpu: GpuSpec, name: str, instance: str | None, survey: surveys.Survey) -> str:
    """A vGPU type's profile on ``instance``, or else on any MIG instance. Empty if unknown."""
    on_instance = slice_profiles.of_vgpu_type(name, [instance]) if instance else None
    if on_instance and slices.mig_profile(on_instance) == instance:
        return on_instance
    others = survey.mig_profiles.get(gpu.index) or slice_profiles.mig_profiles(gpu) or ()
    return slice_profiles.of_vgpu_type(name, others) or ""


def _profile_of_type(
    gpu: GpuSpec, number: int | None, instance: str | None, survey: surveys.Survey
) -> str:
    names = (each.name for each in survey.vgpu_types if each.number == number)
    return next(filter(None, (_profile_of_name(gpu, n, instance, survey) for n in names)), "")


def _only_type(gpu: GpuSpec, profile: str, survey: surveys.Survey) -> int:
    """The number of the one listed vGPU type that makes slices of a profile."""
    instance, types = slices.mig_profile(profile), _types(gpu, survey)
    by_name = {each.name: _profile_of_name(gpu, each.name, instance, survey) for each in types}
    able = [each for each in types if by_name[each.name] == profile]
    # Prefer a type whose name says exactly this profile to a type that also runs on others.
    exact = [each for each in able if slice_profiles.of_vgpu_type(each.name) == profile]
    names_by_number = {each.number: each.name for each in exact or able}
    if len(names_by_number) == 1:
        return min(names_by_number)
    hint = ""
    if able:
        hint = f" Several fit: {', '.join(f'{n} ({name})' for n, name in names_by_number.items())}."
    elif others := sorted(filter(None, set(by_name.values()))):
        hint = f" The listed types are for {', '.join(others)}."
    raise _MissingInput(
        f"No input gives the one vGPU type of {profile} on GPU {gpu.index}.{hint} Give "
        f"--vgpu-type, or the output of {_TYPES}."
    )


def as_wished(gpu: GpuSpec, wish: Wish, survey: surveys.Survey) -> GpuSpec:
    """The GPU, sliced as the operator asks. Raises if that is impossible or an input is missing."""
    sliced = _with_slices(gpu, wish, survey)
    named = _profile_of_type(gpu, wish.vgpu_type, slices.mig_profile(wish.profile), survey)
    if named and named != wish.profile:
        raise exceptions.Error(
            f"By its name, vGPU type {wish.vgpu_type} makes slices of {named}, not of "
            f"{wish.profile}. Correct --into or --vgpu-type."
        )
    return sliced


def _with_slices(gpu: GpuSpec, wish: Wish, survey: surveys.Survey) -> GpuSpec:
    profile = wish.profile

    def impossible(problem: str) -> exceptions.Error:
        return exceptions.Error(f"GPU {gpu.index} ({gpu.model}) {problem}")

    if problem := slice_profiles.why_not(gpu, profile):
        raise impossible(problem)
    instance = slices.mig_profile(profile)
    listed = survey.mig_profiles.get(gpu.index) if instance else None
    if listed and instance not in listed:
        raise impossible(f"has no MIG profile {instance}. Its driver lists {', '.join(listed)}.")
    most = slice_profiles.most(gpu, profile, listed)
    count = wish.count or most
    if count is None:
        raise _MissingInput(
            f"It is not known how many of {profile} GPU {gpu.index} holds. Give --count, or the "
            "output of `nvidia-smi mig -lgip`."
        )
    if most and count > most:
        raise impossible(f"holds at most {most} of {profile}, not {count}.")

    types = _types(gpu, survey)
    vgpu_type = wish.vgpu_type or _only_type(gpu, profile, survey)
    has_sriov = gpu.device_type == "type-PF"
    seen_form = types[0].form if types else slices.VF if has_sriov else slices.MDEV
    first_vf = _first_vf(gpu, wish, survey) if has_sriov else None
    slicing = slices.Slicing(
        profile, count, vgpu_type, form=wish.form or seen_form, first_vf=first_vf
    )
    if problem := slice_profiles.problem(gpu, slicing):
        raise impossible(problem)
    return dataclasses.replace(gpu, slicing=slicing)


def _on_its_bus(address: str, gpu: GpuSpec) -> bool:
    return address.rpartition(":")[0] == gpu.address.rpartition(":")[0]


def _types(gpu: GpuSpec, survey: surveys.Survey) -> list[surveys.VgpuType]:
    """The vGPU types that are listed for this GPU, or for no device in particular."""
    return [
        each for each in survey.vgpu_types if not each.address or _on_its_bus(each.address, gpu)
    ]


def _first_vf(gpu: GpuSpec, wish: Wish, survey: surveys.Survey) -> str | None:
    device = survey.devices.get(gpu.address)
    if offset := wish.vf_offset or (device and device.vf_offset):
        return slices.function_after(gpu.address, offset)
    parents = {each.address for each in _types(gpu, survey) if each.address}
    if parents == {gpu.address}:
        return None  # Its mediated devices are on the GPU itself, as on a T4 without SR-IOV.
    virtual = {address for address, each in survey.devices.items() if each.is_virtual}
    if seen := [each for each in virtual | parents if _on_its_bus(each, gpu)]:
        return min(seen)
    raise _MissingInput(
        f"No input gives GPU {gpu.index}'s virtual functions. Give --vf-offset, or the output of "
        "`sudo lspci -Dnnvv`."
    )
