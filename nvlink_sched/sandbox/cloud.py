"""Start a sandbox, inspect it, inject faults into it, and take it down."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import subprocess
import time
from typing import TYPE_CHECKING, Callable, Iterable, Mapping, NamedTuple, Sequence

from nvlink_sched import exceptions
from nvlink_sched.files import atomic
from nvlink_sched.model.topology import Topology
from nvlink_sched.sandbox import backends, configs, control, guests, requirements
from nvlink_sched.sandbox.layout import CLOUDS, REGION, SECOND_CELL, USERS, SandboxFiles, State
from nvlink_sched.sandbox.options import Options
from nvlink_sched.sandbox.real import image, libvirtd
from nvlink_sched.sandbox.real import requirements as real_requirements
from nvlink_sched.topology import file as topology_file

if TYPE_CHECKING:
    from openstack.connection import Connection

CONTROLLERS = ("nova-conductor", "nova-scheduler", "nova-api")
QUEUE = "nvlink-queue"
START_TIMEOUT_S = 600

GUEST_NETWORK = "guest-network"

_APIS = ("keystone", "glance", "placement", "neutron", "horizon")
_SECOND_CONDUCTOR = f"nova-conductor@{SECOND_CELL}"
_JOBS = ("nova-setup", "finish")


class ServiceStatus(NamedTuple):
    name: str
    state: str
    """``up``, ``starting`` or ``down``."""
    pid: int | None
    url: str | None


def compute(host: str) -> str:
    """The name of a host's nova-compute service."""
    return f"nova-compute@{host}"


def hypervisor(host: str) -> str:
    """The name of the service that is a host's real libvirtd, with its guests."""
    return f"hypervisor@{host}"


def _apis(options: Options) -> list[str]:
    optional = {"neutron": options.has_neutron, "horizon": options.horizon}
    return [name for name in _APIS if optional.get(name, True)]


class Sandbox:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.layout = SandboxFiles(directory)
        self._supervisor: subprocess.Popen[bytes] | None = None

    @property
    def state(self) -> State:
        return self.layout.load()

    @property
    def topology(self) -> Topology:
        return topology_file.load(self.layout.topology)

    def up(
        self,
        options: Options,
        progress: Callable[[str], None] = lambda _: None,
        note: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Start a new cloud. It ends with this process, unless ``detach`` is called.

        ``progress`` is given each service that is up, and ``note`` a sentence before a long wait.
        """
        if options.real_guests and (lacking := real_requirements.obstacle(self.layout.root)):
            raise exceptions.Error(lacking)
        if options.production:
            backends.check_installed()
        if options.horizon:
            requirements.check_horizon()
        if options.has_neutron:
            requirements.check_neutron()
        self._supervisor = control.launch(self.layout)
        try:
            self._write_files(options)
            if options.real_guests:
                self.layout.guest_image.symlink_to(image.cached(image.GUEST, note))
                self.layout.guest_network.symlink_to(control.ask(self.layout, "network"))
            computes = [compute(host) for host in options.hosts]
            stages: list[Sequence[str]] = [
                (*self._infrastructure(), *_apis(options), "nova-setup"),
                self._controllers(),
            ]
            if options.production:
                # New computes that record their PCI devices at once deadlock in MariaDB.
                stages = [backends.SERVICES, *stages, *([name] for name in computes)]
            else:
                stages.append(computes)
            stages.append(["finish", QUEUE] if options.queue else ["finish"])
            for stage in stages:
                self.start(*stage, progress=progress)
        except BaseException:
            self._halt()
            raise

    def _controllers(self) -> list[str]:
        state = self.state
        optional = {_SECOND_CONDUCTOR: bool(state.second_cell), "nova-metadata": state.real_guests}
        return [*CONTROLLERS, *(name for name in optional if optional[name])]

    def _infrastructure(self) -> list[str]:
        state = self.state
        return [GUEST_NETWORK, *map(hypervisor, state.hosts)] if state.real_guests else []

    def detach(self) -> None:
        control.ask(self.layout, "detach")

    def down(self) -> bool:
        """End every process and delete the files. False where there was no sandbox."""
        self._halt()
        if not self.layout.marker.exists():
            return False
        self.layout.remove()
        return True

    def services(self) -> list[ServiceStatus]:
        known = control.ask(self.layout, "status")
        state = self.state
        found = []
        for name, (pid, exit_status) in known.items():
            url = state.url(name) if name in (*_APIS, "nova-api", QUEUE) else None
            if exit_status is None:
                ready = self.layout.ready(name).exists()
                found.append(ServiceStatus(name, "up" if ready else "starting", pid, url))
            elif name not in _JOBS:
                found.append(ServiceStatus(name, "down", None, url))
        return found

    def start(self, *names: str, progress: Callable[[str], None] = lambda _: None) -> None:
        """Start services side by side, and wait until each serves."""
        for name in names:
            control.ask(self.layout, "start", name, None, {})
        self._wait(names, progress)

    def stop(self, *names: str) -> None:
        """Kill services. Guests keep running, as they do when nova-compute dies.

        Real guests end with their host's ``hypervisor``, as in a power cut. ``cell2`` stands for
        the second cell's services and its database.
        """
        known = [service.name for service in self.services()]
        known += [SECOND_CELL] if self.state.second_cell else []
        for name in names:
            if name not in known:
                raise exceptions.Error(f"No service is named {name}. There are {', '.join(known)}.")
        if SECOND_CELL in names:
            self.layout.outage(f"nova_{SECOND_CELL}").touch()
        for name in self._expanded(names):
            control.ask(self.layout, "stop", name)
        for host in self.state.hosts:
            if hypervisor(host) in names:
                libvirtd.forget_running_guests(self.layout.libvirt(host))

    def _expanded(self, names: Sequence[str]) -> tuple[str, ...]:
        in_cell = [_SECOND_CONDUCTOR, *map(compute, self.state.second_cell)]
        each = (in_cell if name == SECOND_CELL else [name] for name in names)
        return tuple(dict.fromkeys(service for services in each for service in services))

    def restart(self, *names: str) -> None:
        """Restart services with their current configuration files. The default is all of Nova."""
        names = names or (*self._controllers(), *map(compute, self.state.hosts))
        self.stop(*names)
        names = self._expanded(names)
        if _SECOND_CONDUCTOR in names:
            self.layout.outage(f"nova_{SECOND_CELL}").unlink(missing_ok=True)
        for stage in (backends.SERVICES, self._infrastructure(), _APIS, self._controllers()):
            self.start(*(name for name in names if name in stage))
            names = tuple(name for name in names if name not in stage)
        self.start(*names)

    def configure(self, options: Options) -> None:
        """Rewrite Nova's files for other options on the same hosts. ``restart`` applies them."""
        state = self.state
        state.plain_hosts = state.hosts if options.stock else list(options.plain_hosts)
        self.layout.save(state)
        configs.write_paste(self.layout, options.middleware and not options.stock)
        if QUEUE in state.ports:
            configs.write_queue(self.layout, state, options.queue_conf)
        for host in (None, *state.hosts):
            self.write_nova_conf(host, options.nova_text(host))

    def write_nova_conf(self, host: str | None, text: str) -> None:
        """Replace the operator's part of a compute's nova.conf, or of the controllers' file."""
        configs.write_nova(self.layout, self.state, host, text)

    def set_hardware(self, topology: Topology) -> None:
        """Give the same hosts other devices, as slicing a GPU does. ``restart`` applies them."""
        atomic.write(self.layout.topology, topology_file.dump(topology))

    def set_gpu_present(self, host: str, address: str, present: bool) -> None:
        """Take a GPU off its host's PCI bus or put it back, and restart nova-compute to see it."""
        flag = self.layout.missing_gpu(host, address)
        if present:
            flag.unlink(missing_ok=True)
        else:
            flag.touch()
        self.restart(compute(host))

    def set_console(self, host: str, text: str, server: str | None = None) -> None:
        """Give a console log to one server, by its UUID, or to the host's other servers."""
        atomic.write(self.layout.console(host, server), text)

    def reserve_port(self) -> int:
        """A loopback port for ``run_program``, which must bind it with SO_REUSEADDR."""
        return int(control.ask(self.layout, "port"))

    def run_program(
        self, name: str, argv: Sequence[str], environment: Mapping[str, str] | None = None
    ) -> None:
        """Add a service that ends with the sandbox, and wait until it creates run/NAME.ready."""
        control.ask(self.layout, "start", name, list(argv), dict(environment or {}))
        self._wait([name], lambda _: None)

    def guests(self) -> list[guests.Guest]:
        return [guest for host in self.state.hosts for guest in guests.running(self.layout, host)]

    def connect(self, cloud: str = "sandbox") -> Connection:
        """An SDK connection that no clouds.yaml, OS_* variable or proxy of the caller affects."""
        import openstack

        connection = openstack.connect(
            load_yaml_config=False,
            load_envvars=False,
            auth=configs.login(self.state, CLOUDS[cloud]),
            region_name=REGION,
            api_timeout=START_TIMEOUT_S,
        )
        connection.session.session.trust_env = False
        return connection

    def _write_files(self, options: Options) -> None:
        listeners = [*_apis(options), "nova-api"]
        if options.production:
            listeners += backends.PORTS
        if options.queue:
            listeners.append(QUEUE)
        state = State(
            hosts=options.hosts,
            plain_hosts=[],
            fabric_hook=options.fabric_hook and not options.stock,
            production=options.production,
            ports={name: self.reserve_port() for name in listeners},
            passwords={name: secrets.token_hex(16) for name in (*USERS, *backends.SERVICES)},
            second_cell=list(options.second_cell),
            real_guests=options.real_guests,
        )
        self.layout.save(state)
        self.set_hardware(options.topology)
        configs.write_all(self.layout, state)
        self.configure(options)

    def _wait(self, names: Iterable[str], progress: Callable[[str], None]) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        waiting = list(names)
        while waiting:
            status = control.ask(self.layout, "status")
            for name in list(waiting):
                if self.layout.ready(name).exists():
                    waiting.remove(name)
                    progress(name)
                elif status[name][1] is not None:
                    raise self._failure(name, "failed to start")
                elif time.monotonic() > deadline:
                    raise self._failure(name, f"did not start within {START_TIMEOUT_S} s")
            time.sleep(0.1 if waiting else 0)

    def _failure(self, name: str, what: str) -> exceptions.Error:
        log = self.layout.log(name)
        lines = log.read_text(errors="replace").strip().splitlines()[-200:]
        errors = [line for line in lines if "Error" in line or "exception." in line] or lines
        cause = (
            re.sub(r"^.* (ERROR|CRITICAL) \S+ ", "", errors[-1])[:400] if errors else "no output"
        )
        return exceptions.Error(f"{name} {what}: {cause} (more in {log})")

    def _halt(self) -> None:
        supervisor, self._supervisor = self._supervisor, None
        try:
            control.kill_all(self.layout)
        finally:
            if supervisor:
                with contextlib.suppress(OSError):
                    supervisor.communicate()
