"""A sandbox's directory: where everything is, and what was decided when it started."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
from pathlib import Path

from nvlink_sched import exceptions
from nvlink_sched.files import atomic

FORMAT = 1
REGION = "RegionOne"
IMAGE = "sandbox"
"""The name of the image in Glance."""
NETWORK = "sandbox"
"""The name of the shared network, in a sandbox with Neutron."""
SUBNET = "10.0.0.0/16"
SECOND_CELL = "cell2"

USERS = {"admin": "admin", "alice": "alpha", "bob": "beta", "service": "service", "queue": "queue"}
"""Each user's project."""
CLOUDS = {"sandbox": "admin", "sandbox-alice": "alice", "sandbox-bob": "bob"}
"""The user behind each entry of clouds.yaml."""

DATABASES = (
    "keystone",
    "glance",
    "placement",
    "neutron",
    "nova_api",
    "nova_cell0",
    "nova_cell1",
    "queue",
)

_MARKER = ".nvlink-sandbox"
_FOLDERS = ("db", "etc", "hosts", "images", "logs", "run")
_CONTENTS = (*_FOLDERS, "clouds.yaml", "fabric", "heat", "horizon", "state.json", "topology.yaml")


@dataclasses.dataclass
class State:
    hosts: list[str]
    plain_hosts: list[str]
    """The hosts that run plain nova-compute."""
    fabric_hook: bool
    production: bool
    ports: dict[str, int]
    passwords: dict[str, str]
    second_cell: list[str] = dataclasses.field(default_factory=list)
    """The hosts in the second cell."""
    real_guests: bool = False

    @property
    def has_neutron(self) -> bool:
        return "neutron" in self.ports

    @property
    def cells(self) -> list[str]:
        return ["cell1", SECOND_CELL] if self.second_cell else ["cell1"]

    def address_of(self, host: str) -> str:
        """The address by which Nova tells this host from the others. Nothing listens there."""
        return f"127.0.1.{self.hosts.index(host) + 1}"

    def cell_of(self, host: str | None) -> str:
        return SECOND_CELL if host in self.second_cell else "cell1"

    def cell_transport_url(self, cell: str) -> str:
        """The first cell shares its broker with the controllers."""
        return self.transport_url + (cell if cell == SECOND_CELL else "")

    def url(self, service: str) -> str:
        path = {"keystone": "/v3", "nova-api": "/v2.1"}.get(service, "")
        return f"http://127.0.0.1:{self.ports[service]}{path}"

    def database_url(self, name: str) -> str:
        if not self.production:
            return f"sqlite:///db/{name}.sqlite?timeout=120"
        login = f"openstack:{self.passwords['mariadb']}"
        return f"mysql+pymysql://{login}@127.0.0.1:{self.ports['mariadb']}/{name}?charset=utf8"

    @property
    def transport_url(self) -> str:
        if not self.production:
            return "fake:/"
        login = f"openstack:{self.passwords['rabbitmq']}"
        return f"rabbit://{login}@127.0.0.1:{self.ports['rabbitmq']}/"


class SandboxFiles:
    """The paths in a sandbox. Services run in ``root``, so their files use relative paths."""

    def __init__(self, root: str | os.PathLike[str] = ".") -> None:
        self.root = Path(root).resolve()
        self.marker = self.root / _MARKER
        """Says that the directory is ours. The supervisor holds a lock on it."""
        self.etc = self.root / "etc"
        self.run = self.root / "run"
        self.logs = self.root / "logs"
        self.clouds_yaml = self.root / "clouds.yaml"
        self.topology = self.root / "topology.yaml"
        self.api_paste = self.etc / "api-paste.ini"
        self.queue_conf = self.etc / "nvlink-queue.conf"
        self.guest_image = self.run / "guest-image"
        """A link to the image of real guests."""
        self.guest_network = self.run / "guest-network"
        """A link to the network namespace of real guests."""
        self.dhcp_hosts = self.run / "dhcp"
        """Has a file for each port, with its MAC address and its IP address."""
        self.this_host = self.run / "host"
        """Where the processes of a host with real guests see that host's folder."""

    def host(self, host: str) -> Path:
        return self.root / "hosts" / host

    def libvirt(self, host: str) -> Path:
        """Has the etc, run and var of a host's real libvirtd."""
        return self.host(host) / "libvirt"

    def recordings(self, host: str) -> Path:
        """May hold output for nvidia-smi in real guests, in files named after its arguments."""
        return self.host(host) / "nvidia-smi"

    def nova_conf(self, host: str | None = None) -> Path:
        """A compute's nova.conf, or the one that the controllers share."""
        return (self.host(host) if host else self.etc) / "nova.conf"

    def log(self, service: str) -> Path:
        return self.logs / f"{service}.log"

    def ready(self, service: str) -> Path:
        return self.run / f"{service}.ready"

    def outage(self, database: str) -> Path:
        """While this file exists, the database refuses connections."""
        return self.run / f"{database}.down"

    def failing_requests(self, service: str) -> Path:
        """While this file exists, an API answers some requests with an error.

        The file has an HTTP status, a space, and a regular expression for ``METHOD /path?query``.
        """
        return self.run / f"{service}.failing"

    def missing_gpu(self, host: str, address: str) -> Path:
        """While this file exists, the host's PCI bus does not have the GPU."""
        return self.host(host) / f"missing-{address}"

    def missing_gpus(self, host: str) -> set[str]:
        return {flag.name.partition("-")[2] for flag in self.host(host).glob("missing-*")}

    def broken_gpu(self, host: str, address: str) -> Path:
        """While this file exists, the device is on the bus, but no guest starts with it."""
        return self.host(host) / f"broken-{address}"

    def console(self, host: str, server: str | None = None) -> Path:
        """The console log of one server, by its UUID, or of the host's other servers."""
        return self.host(host) / (f"console-{server}.log" if server else "console.log")

    def load(self) -> State:
        try:
            fields = json.loads((self.root / "state.json").read_text())
            if fields.pop("format") == FORMAT:
                return State(**fields)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            pass
        raise exceptions.Error(
            f"{self.root} holds no sandbox that this version can read. "
            "Run `sandbox down`, then `sandbox up`."
        )

    def save(self, state: State) -> None:
        fields = {"format": FORMAT, **dataclasses.asdict(state)}
        atomic.write(self.root / "state.json", json.dumps(fields, indent=2), 0o600)

    def claim(self) -> None:
        """Take a new or empty directory, or keep one that already is a sandbox's."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            if not self.marker.exists() and any(self.root.iterdir()):
                raise exceptions.Error(
                    f"{self.root} is not empty and is not a sandbox. Name a new directory."
                )
            self.root.chmod(0o700)
            self.marker.touch(0o600)
        except OSError as error:
            raise exceptions.Error(f"{self.root}: cannot use it: {error.strerror}.") from error

    def reset(self) -> None:
        self._empty()
        for name in _FOLDERS:
            (self.root / name).mkdir(0o700)

    def remove(self) -> None:
        """Delete what a sandbox wrote. Files that a person added to ``root`` stay."""
        self._empty()
        if list(self.root.iterdir()) == [self.marker]:
            self.marker.unlink()
            self.root.rmdir()

    def _empty(self) -> None:
        for path in (self.root / name for name in _CONTENTS):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
