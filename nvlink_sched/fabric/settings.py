"""What the hook knows of its host. ``fabric install`` works it out once, from the topology."""

from __future__ import annotations

import json
from typing import Iterable, Mapping, NamedTuple

from nvlink_sched import exceptions

VERSION = 1

HOOK = "/etc/libvirt/hooks/qemu.d/50-nvlink-sched"
STATE_DIR = "/run/nvlink-sched"
LIBVIRT_RUN_DIR = "/run/libvirt/qemu"
LIBVIRT_CONFIG_DIR = "/etc/libvirt/qemu"
TIMEOUT = 120.0


class Settings(NamedTuple):
    modules: Mapping[str, int]
    """Module id by PCI address, for the GPUs behind the switch."""
    fmpm: tuple[str, ...]
    """The command that reaches Fabric Manager, to which one operation is appended."""
    timeout: float = TIMEOUT
    service_vm: str | None = None
    state_dir: str = STATE_DIR
    libvirt_run_dir: str = LIBVIRT_RUN_DIR
    libvirt_config_dir: str = LIBVIRT_CONFIG_DIR

    def addresses(self, modules: Iterable[int]) -> list[str]:
        wanted = set(modules)
        return sorted(address for address, module in self.modules.items() if module in wanted)


def dumps(settings: Settings) -> str:
    return json.dumps({"version": VERSION, **settings._asdict()})


def loads(text: str) -> Settings:
    try:
        fields = json.loads(text)
        version = fields.pop("version")
        if version != VERSION:
            raise exceptions.Error(
                f"The hook's settings are of version {version!r}, and this release reads "
                f"{VERSION}. Run `nvlink-sched fabric install` again."
            )
        found = Settings(**fields)
        return found._replace(
            modules={address: int(module) for address, module in found.modules.items()},
            fmpm=tuple(found.fmpm),
            timeout=float(found.timeout),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise exceptions.Error(
            "The hook's settings are damaged. Run `nvlink-sched fabric install` again."
        ) from error
