"""Nova's isolated aggregates: GPU hosts kept for GPU servers, and hosts kept for one project.

Nova keeps a request off an aggregate that has ``trait:T=required`` unless the request requires T.
For GPU hosts T is the interlock, which every published flavor has, so no flavor has to change.
"""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

from nvlink_sched import exceptions
from nvlink_sched.fleet.snapshot import Aggregate, Flavor, Host, Snapshot
from nvlink_sched.model import specs, traits
from nvlink_sched.operations.publish.catalog import Catalog

GPU_HOSTS = "nvlink-gpu-hosts"
PROJECT_HOSTS = "nvlink-project-"


def is_ours(aggregate: Aggregate) -> bool:
    return aggregate.name == GPU_HOSTS or aggregate.name.startswith(PROJECT_HOSTS)


def project_trait(project_id: str) -> str:
    return traits.fact(traits.PROJECT, project_id)


def project_spec(project_id: str) -> dict[str, str]:
    """The requirement for a project's hosts, as an aggregate's metadata and as an extra spec."""
    return {f"trait:{project_trait(project_id)}": "required"}


def owner(flavor: Flavor) -> str | None:
    """The id of the project on whose hosts alone a flavor lands."""
    for project in flavor.projects:
        if project_spec(project).items() <= flavor.extra_specs.items():
            return project
    # A run that was killed has not given the project access yet.
    required = (key.partition(":")[2] for key in flavor.extra_specs)
    return next(iter(traits.facts(traits.PROJECT, required)), None)


def dedicated_now(snapshot: Snapshot) -> dict[str, tuple[str, ...]]:
    """The names of the hosts that are set aside now, by project id."""
    return {
        aggregate.name[len(PROJECT_HOSTS) :]: tuple(sorted(aggregate.hosts))
        for aggregate in snapshot.aggregates
        if aggregate.name.startswith(PROJECT_HOSTS)
    }


def dedicated(snapshot: Snapshot, catalog: Catalog) -> dict[str, tuple[str, ...]]:
    """The names of the hosts that the catalog leaves set aside, by project id."""
    wanted = dedicated_now(snapshot)
    known = {host.name for host in snapshot.gpu_hosts}
    for project, names in catalog.dedicated.items():
        if bad := set(names) - known:
            raise exceptions.Error(
                f"{min(bad)} is not a host with NVLink GPUs. 'nvlink-sched host list' names them."
            )
        wanted[project] = tuple(sorted(set(names)))

    owners: dict[str, str] = {}
    for project, names in wanted.items():
        for name in names:
            if owners.setdefault(name, project) != project:
                both = " and ".join(snapshot.projects.get(p, p) for p in (owners[name], project))
                raise exceptions.Error(f"{name} cannot be set aside for both {both}. Release one.")
    return {project: names for project, names in sorted(wanted.items()) if names}


def aggregates(
    snapshot: Snapshot, isolate: bool | None, set_aside: Mapping[str, Sequence[str]]
) -> list[Aggregate]:
    """Our aggregates, as they are to be."""
    found = [
        Aggregate(PROJECT_HOSTS + project, tuple(names), project_spec(project))
        for project, names in set_aside.items()
    ]
    now = next((each for each in snapshot.aggregates if each.name == GPU_HOSTS), None)
    if isolate or (isolate is None and now is not None):
        names = {host.name for host in snapshot.gpu_hosts if not _serves_vgpus(host)}
        found.append(Aggregate(GPU_HOSTS, tuple(sorted(names)), {specs.INTERLOCK: "required"}))
    return found


def _serves_vgpus(host: Host) -> bool:
    """Whether it has mdevs or virtual functions, which flavors without the interlock ask for."""
    return any("VGPU" in device.resource_class for device in host.devices)


def notes(snapshot: Snapshot, wanted: Sequence[Aggregate]) -> Iterator[str]:
    """What isolation does not do, or does to others, in this cloud."""
    if not wanted:
        return
    yield (
        "Set [scheduler] enable_isolated_aggregate_filtering = true in nova-api's nova.conf, or "
        "availability counts the isolated hosts for every flavor. The API does not show the option."
    )
    for aggregate in wanted:
        misplaced = sum(
            server.host in aggregate.hosts
            and not aggregate.metadata.items() <= server.flavor.extra_specs.items()
            for server in snapshot.servers
        )
        if misplaced:
            yield (
                f"Servers on the hosts of {aggregate.name} that could not be placed there now: "
                f"{misplaced}. They stay until you move them."
            )
    isolated = next((each.hosts for each in wanted if each.name == GPU_HOSTS), None)
    if isolated is None:
        return
    for host in snapshot.gpu_hosts:
        if host.name not in isolated:
            yield f"{host.name} also serves vGPUs, so it stays open to other flavors."
    for flavor in snapshot.flavors:
        if flavor.aliases and specs.INTERLOCK not in flavor.extra_specs:
            yield (
                f"{flavor.name} asks for PCI devices, but cannot use the isolated hosts. If it "
                f"asks for NVLink GPUs, give it {specs.INTERLOCK}=required."
            )
