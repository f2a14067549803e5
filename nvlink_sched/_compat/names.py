"""Where released modules and their members are now. All paths are below ``nvlink_sched``."""

from __future__ import annotations


def _moved(old: str, new: str, modules: str) -> dict[str, str]:
    return {f"{old}.{name}": f"{new}.{name}" for name in modules.split()}


def _package(old: str, new: str, modules: str) -> dict[str, str]:
    return {old: new, **_moved(old, new, modules)}


def _now_in(home: str, names: str) -> dict[str, str]:
    return {name: f"{home}:{name}" for name in names.split()}


def _attributes(owner: str, delegate: str, names: str) -> dict[str, str]:
    return {f"{owner}.{name}": f"{delegate}.{name}" for name in names.split()}


MODULES = {
    "api.verdict": "_compat.api",
    **_moved("cloud", "operations", "jobs mover offers signals"),
    "cloud.publisher": "operations.publish.publisher",
    **_moved("reports", "fleet", "demand domains fleet freeing moves room selectors"),
    **_moved("reports", "fleet", "snapshot snapshot_file"),
    **_moved("reports", "operations", "cordon defrag drain resume"),
    **_package("reports.adopt", "doctor.adopt", "classes obstacles old_flavors plan"),
    **_package("reports.doctor", "doctor", "aliases controllers devices evidence"),
    **_moved("reports.doctor", "novaconf", "entries"),
    **_moved("reports.doctor", "doctor", "flavors hosts spelling values vgpu wiring"),
    **_package("reports.publish", "operations.publish", "catalog design isolation plan sizing"),
    **_package("topology.host", "topology.discovery", "check discover kfd nvml sysfs"),
    **_moved("topology", "novaconf", "deployers devicespec hostdevices options render vfio"),
    "topology.novaconf": "novaconf.parsing",
}
"""The new name of each module that has moved."""

_ROOM = (
    "aggregates spare clique has_model barrier shortfall shortage how_many fits admits_move rank"
)

MEMBERS = {
    "api.ask": _now_in("_compat.api", "Ask Gpus of"),
    "api.create": _now_in("_compat.api", "read"),
    "api.stock": {
        "Stock": "api.stock:Reader",
        **_now_in("_compat.api", "Host Reader.hosts"),
    },
    "cli.flavor": _now_in("cli.publish", "Publish"),
    "cli.launch": _now_in("operations.launch", "FIRST_PAUSE_S LONGEST_PAUSE_S"),
    "cli.selecting": _now_in("fleet.selectors", "NO_MATCH"),
    "cloud.read_nova": _now_in("_compat.cloud", "limits"),
    "doctor.adopt.plan": {"Plan": "doctor.adopt.plan:AdoptPlan"},
    "fleet.fleet": _now_in("model.versions", "LIMITS_ENFORCED_FROM"),
    "fleet.room": {
        **_now_in("_compat.room", "Room"),
        **_attributes("HostRoom", "_compat.room:Room", f"{_ROOM} free_gpus"),
    },
    "model.choice": _now_in("_compat.model", "best host_rank how_many options spreads"),
    "model.fit": {"Choice.look": "_compat.scheduler:Pick.look"},
    "model.hosts": _attributes(
        "HostGpus", "_compat.model:HostGpus", "take release best how_many rank admits_move"
    ),
    "model.jobs": {"Plan": "model.jobs:Scope", "Room": "model.jobs:HostCount"},
    "model.sharing": {"Colour": "model.sharing:Kind", **_now_in("_compat.model", "shares")},
    "operations.defrag": {"Plan": "operations.defrag:DefragPlan"},
    "operations.drain": {"Plan": "operations.drain:DrainPlan"},
    "operations.publish.design": {
        "models": "fleet.fleet:model_classes",
        **_now_in("model.facts", "nominal_gib"),
    },
    "operations.publish.plan": {"Plan": "operations.publish.plan:PublishPlan"},
    "reports.audit": _now_in("fleet.records", "STUCK_AFTER"),
    "reports.capacity": _now_in("_compat.model", "Wanted"),
    "reports.usage": _now_in("fleet.lives", "Action"),
    "scheduler.offer": {
        "MAX_CANDIDATES": "model.fit:MAX_CHOICES",
        **_now_in("_compat.scheduler", "Pick Offer.stock Offer.room Offer.picks Offer.promise"),
        **_now_in("_compat.scheduler", "Offer.has_spare"),
    },
    "scheduler.query": _now_in(
        "_compat.scheduler", "Placement.free_sizes Placement.offers Placement.refresh"
    ),
    "scheduler.claim": _now_in("_compat.scheduler", "Claims"),
    "scheduler.seam": {
        **_now_in("_compat.scheduler", "only_resources"),
        **_now_in("scheduler.shaping", "without_groups"),
    },
    "scheduler.tracker": _now_in("_compat.scheduler", "colours"),
}
"""By a module's present name: each ``name`` or ``Class.name`` that left it, and where it is."""
