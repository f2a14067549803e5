"""Configuration in the form and the layout that each way of deploying Nova takes."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any, Callable, Iterable, Mapping

import yaml

from nvlink_sched import exceptions
from nvlink_sched.files import atomic
from nvlink_sched.model import topology as model
from nvlink_sched.novaconf import host_setup, hostdevices, render
from nvlink_sched.novaconf.parsing import NovaConf
from nvlink_sched.topology import lookup
from nvlink_sched.topology.hardware import gpu_products
from nvlink_sched.topology.survey import Warn

HEADER = "# Written by `nvlink-sched config render`. Edit the topology file and render again.\n"

# An override replaces what the os_nova role would write, so we build ours from the role's
# variables.
_OSA_FILTERS = (
    "nova_scheduler_default_filters + nova_scheduler_extra_filters"
    " + (nova_blazar_scheduler_filters if nova_blazar_enabled | bool else [])"
)
_OSA_AVAILABLE = (
    '{"blazarnova.scheduler.filters.blazar_filter.BlazarFilter": none}'
    " if nova_blazar_enabled | bool else {}"
)
_OSA_VARIABLES = {"alias": "nova_pci_alias", "device_spec": "nova_device_spec"}
_KOLLA_SERVICES = ("nova-api", "nova-conductor", "nova-super-conductor", "nova-scheduler")

# For each format: the files for the controllers, and the file for one host.
_LAYOUTS: dict[str, tuple[tuple[str, ...], str]] = {
    "ini": (("controller.conf",), "hosts/{}/nvlink.conf"),
    "kolla": (tuple(f"nova/{service}.conf" for service in _KOLLA_SERVICES), "nova/{}/nova.conf"),
    "helm": (("nvlink-values.yaml",), ""),
    "osa": (("group_vars/nova_all.yml",), "host_vars/{}.yml"),
    "modprobe": ((), "hosts/{}/nvlink-vfio.conf"),
    "driverctl": ((), "hosts/{}/nvlink-vfio.sh"),
    "bind": ((), "hosts/{}/nvlink-vfio.sh"),
    "slices": ((), "hosts/{}/slices.sh"),
    "mig-parted": ((), "hosts/{}/mig-parted.yaml"),
}
_SLICING = {"slices": host_setup.slices_script, "mig-parted": host_setup.mig_parted}
_BINDINGS = {
    "bind": host_setup.bind,
    "driverctl": host_setup.driverctl,
    "modprobe": host_setup.modprobe,
}


@dataclasses.dataclass(frozen=True)
class Renderer:
    topology: model.Topology
    format: str
    existing: NovaConf
    warn: Warn

    def controller(self) -> str:
        if self.format == "helm":
            return HEADER + self._helm(self._controller_options(), self.topology.hosts)
        if self.format == "osa":
            return HEADER + _osa(self._controller_options())
        if self.format in (*_BINDINGS, *_SLICING):
            raise exceptions.Error(f"--format {self.format} is for a GPU host. Give --host.")
        return HEADER + render.ini(self._controller_options())

    def compute(self, host: str) -> str:
        kind = lookup.kind_of(self.topology, host)
        if gpu_products.has_grace(kind):
            self.warn(f"{kind.name}: {gpu_products.GRACE_WARNING}")
        if self.format in _BINDINGS:
            return HEADER + self._binding(kind)
        if self.format in _SLICING:
            return HEADER + _SLICING[self.format](kind)
        if self.format == "helm":
            return HEADER + self._helm([], [host])
        if self.format == "osa":
            # A host's variable replaces its group's variable, and the host may be a controller too.
            return HEADER + _osa([*self._controller_options(), *self._compute_options(host)])
        return HEADER + render.ini(self._compute_options(host))

    def files(self) -> dict[str, str]:
        """Everything, by path below the deployer's configuration directory."""
        shared, per_host = _LAYOUTS[self.format]
        for kind in self.topology.kinds:
            if not kind.hosts:
                self.warn(f"Kind {kind.name} lists no hosts, so nothing is written for it.")
        found = {path: self.controller() for path in shared}
        if per_host:
            found.update(
                {per_host.format(host): self.compute(host) for host in self.topology.hosts}
            )
        return found

    def _binding(self, kind: model.HostKind) -> str:
        if self.format != "bind" and host_setup.behind_nvswitches(kind):
            self.warn(
                f"{kind.name} has NVSwitches, and this binds its GPUs to vfio-pci for good. NVIDIA "
                "activates a partition while its own driver holds the GPUs: use --format bind."
            )
        nics = hostdevices.remaining_nics(kind, self.existing, self.warn)
        return _BINDINGS[self.format](dataclasses.replace(kind, nics=tuple(nics)))

    def _controller_options(self) -> list[render.Option]:
        filters = () if self.format == "osa" else render.NOVA_FILTERS
        return render.controller_options(self.topology, self.existing, self.warn, filters)

    def _compute_options(self, host: str) -> list[render.Option]:
        return render.compute_options(self.topology, host, self.existing, self.warn)

    def _helm(self, shared: list[render.Option], hosts: Iterable[str]) -> str:
        def nova(found: list[render.Option]) -> dict[str, Any]:
            return {"nova": _sections(found, lambda v: {"type": "multistring", "values": list(v)})}

        conf = nova(shared) if shared else {}
        # One file has all the hosts, because Helm replaces a list instead of merging it.
        overrides = [{"name": host, "conf": nova(self._compute_options(host))} for host in hosts]
        if overrides:
            conf["overrides"] = {"nova_compute": {"hosts": overrides}}
        return _yaml({"conf": conf})


def _osa(found: list[render.Option]) -> str:
    variables: dict[str, Any] = {
        _OSA_VARIABLES[key]: list(value) for _, key, value in found if key in _OSA_VARIABLES
    }
    # config_template repeats an option for each key of a mapping that has no values.
    rest = (option for option in found if option.key not in _OSA_VARIABLES)
    overrides = _sections(rest, dict.fromkeys)
    ours = {key: value for _, key, value in found}
    first, *others = map(json.dumps, str(ours["enabled_filters"]).split(","))
    enabled = f"([{first}] + {_OSA_FILTERS} + [{', '.join(others)}]) | unique | join(',')"
    paths = ", ".join(f"{json.dumps(path)}: none" for path in ours["available_filters"])
    overrides["filter_scheduler"].update(
        enabled_filters=f"{{{{ {enabled} }}}}",
        available_filters=f"{{{{ {{{paths}}} | combine({_OSA_AVAILABLE}) }}}}",
    )
    return _yaml({**variables, "nova_nova_conf_overrides": overrides})


def _sections(
    found: Iterable[render.Option], repeated: Callable[[tuple[str, ...]], object]
) -> dict[str, dict[str, object]]:
    sections: dict[str, dict[str, object]] = {}
    for section, key, value in found:
        sections.setdefault(section, {})[key] = value if isinstance(value, str) else repeated(value)
    return sections


def _yaml(data: object) -> str:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(data, Dumper=dumper, sort_keys=False, width=1 << 20)


def write(files: Mapping[str, str]) -> None:
    """Write all of the files, or none if any would replace a file that we did not write."""
    try:
        for path in files:
            if os.path.isfile(path):
                with open(path, errors="replace") as stream:
                    if stream.readline(len(HEADER)) not in (HEADER, ""):
                        raise exceptions.Error(
                            f"{path} was not written by this command, and is left alone. "
                            "Render elsewhere, and merge the two by hand."
                        )
        for path in files:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    except OSError as error:
        raise exceptions.Error(f"{error.filename}: cannot write: {error.strerror}.") from error
    atomic.write_all(files)
