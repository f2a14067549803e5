"""The configuration files of a sandbox's services and clients."""

from __future__ import annotations

import re
import secrets
import shlex
import sys
import sysconfig
from pathlib import Path
from typing import Any, Dict

import yaml

from nvlink_sched import exceptions
from nvlink_sched.files import atomic
from nvlink_sched.sandbox.layout import CLOUDS, REGION, USERS, SandboxFiles, State
from nvlink_sched.sandbox.real import libvirtd

Sections = Dict[str, Dict[str, object]]

_DIVIDER = "# Above: the sandbox's plumbing. Below: what an operator adds.\n"
# The default is a RabbitMQ on this machine, which would be someone else's.
_NO_BROKER: dict[str, object] = {"transport_url": "fake:/"}
_MIDDLEWARE = """
[filter:nvlink]
paste.filter_factory = nvlink_sched.api.middleware:filter_factory
"""
# A sandbox's servers start and stop in seconds, and nobody wants to wait on it for minutes.
_QUEUE: dict[str, object] = {
    "interval_seconds": 1,
    "lease_seconds": 8,
    "notice_seconds": 5,
    "start_seconds": 15,
    "stop_seconds": 15,
    "min_run_seconds": 5,
    "retry_seconds": 2,
    "lost_seconds": 20,
    "power_off_grace_seconds": 10,
    "failure_grace_seconds": 20,
    "activity_seconds": 5,
}
# Real guests need the default deadlines, and a notice must outlast Nova's cache of metadata.
_QUEUE_WITH_REAL_GUESTS: dict[str, object] = {
    "interval_seconds": 2,
    "notice_seconds": 40,
    "activity_seconds": 10,
    "min_run_seconds": 5,
    "retry_seconds": 2,
    "power_off_grace_seconds": 10,
}


def packaged(name: str) -> Path:
    """A file that a service's wheel installs under etc/, for everyone or for this user."""
    for scheme in (sysconfig.get_paths(), sysconfig.get_paths("posix_user")):
        if (path := Path(scheme["data"], "etc", name)).exists():
            return path
    raise exceptions.Error(f"etc/{name} is not installed. Install the `sandbox` extra again.")


def write_all(layout: SandboxFiles, state: State) -> None:
    """Everything but Nova's own files."""
    for name, sections in _others(state).items():
        atomic.write(layout.etc / name, _ini(sections), 0o600)
    clouds = {
        name: {"auth": login(state, user), "region_name": REGION} for name, user in CLOUDS.items()
    }
    atomic.write(layout.clouds_yaml, yaml.safe_dump({"clouds": clouds}), 0o600)


def write_nova(layout: SandboxFiles, state: State, host: str | None, text: str) -> None:
    sections = _nova(state)
    for name, values in (_compute(layout, state, host) if host else _controller(state)).items():
        sections.setdefault(name, {}).update(values)
    layout.nova_conf(host).parent.mkdir(0o700, exist_ok=True)
    atomic.write(layout.nova_conf(host), f"{_ini(sections)}\n{_DIVIDER}{text}", 0o600)


def write_queue(layout: SandboxFiles, state: State, text: str) -> None:
    sections: Sections = {
        "api": {"bind_port": state.ports["nvlink-queue"]},
        "database": _database(state, "queue"),
        "keystone_authtoken": _authtoken(state),
        "service_auth": _client(state, "queue"),
        "queue": _QUEUE_WITH_REAL_GUESTS if state.real_guests else _QUEUE,
    }
    atomic.write(layout.queue_conf, f"{_ini(sections)}\n{_DIVIDER}{text}", 0o600)


def write_heat(layout: SandboxFiles, state: State) -> None:
    service = {"auth_type": "password", **login(state, "service")}
    sections: Sections = {
        "DEFAULT": {
            "host": "controller",
            **_NO_BROKER,
            "auth_encryption_key": secrets.token_hex(16),
            "region_name_for_services": REGION,
            # These would otherwise be a real Heat's, under /etc/heat and /usr/lib.
            "environment_dir": packaged("heat/environment.d"),
            "template_dir": packaged("heat/templates"),
            "plugin_dirs": "",
        },
        "database": {"connection": "sqlite:///db/heat.sqlite?timeout=120"},
        "keystone_authtoken": {**service, "www_authenticate_uri": service["auth_url"]},
        "trustee": {key: value for key, value in service.items() if "project" not in key},
        "clients_keystone": {"auth_uri": service["auth_url"]},
        "paste_deploy": {"api_paste_config": packaged("heat/api-paste.ini")},
        "oslo_messaging_notifications": {"driver": "noop"},
    }
    atomic.write(layout.etc / "heat.conf", f"{_ini(sections)}\n", 0o600)


def write_paste(layout: SandboxFiles, middleware: bool) -> None:
    text = packaged("nova/api-paste.ini").read_text()
    if middleware:
        text = re.sub(r"(?m)^(keystone = .* keystonecontext) ", r"\1 nvlink ", text) + _MIDDLEWARE
    atomic.write(layout.api_paste, text, 0o600)


def login(state: State, user: str) -> dict[str, Any]:
    return {
        "auth_url": state.url("keystone"),
        "username": user,
        "password": state.passwords[user],
        "project_name": USERS[user],
        "user_domain_id": "default",
        "project_domain_id": "default",
    }


def _ini(sections: Sections) -> str:
    return "\n".join(
        f"[{name}]\n" + "".join(f"{key} = {value}\n" for key, value in values.items())
        for name, values in sections.items()
    )


def _client(state: State, user: str = "service") -> dict[str, object]:
    return {"auth_type": "password", **login(state, user), "region_name": REGION}


def _authtoken(state: State) -> dict[str, object]:
    return {
        **_client(state),
        "www_authenticate_uri": state.url("keystone"),
        "token_cache_time": 3600,
    }


def _database(state: State, name: str) -> dict[str, object]:
    return {"connection": state.database_url(name), "sqlite_synchronous": False}


def _neutron(state: State) -> Sections:
    return {
        "DEFAULT": {
            **_NO_BROKER,
            "core_plugin": "ml2",
            "state_path": "run",
            "api_paste_config": packaged("neutron/api-paste.ini"),
            "dhcp_agent_notification": False,
            "rpc_workers": 0,
        },
        "database": _database(state, "neutron"),
        "keystone_authtoken": _authtoken(state),
        "nova": _client(state),
        "oslo_concurrency": {"lock_path": "$state_path/locks"},
        "ml2": {"mechanism_drivers": "nvlink_sandbox", "extension_drivers": "port_security"},
    }


def _others(state: State) -> dict[str, Sections]:
    return {
        **({"neutron.conf": _neutron(state)} if state.has_neutron else {}),
        "keystone.conf": {
            "DEFAULT": _NO_BROKER,
            "database": _database(state, "keystone"),
            "cache": {"enabled": True, "backend": "dogpile.cache.memory"},
            # The passwords are long and random, so slow hashing would protect nothing.
            "identity": {"password_hash_rounds": 4},
            "token": {"expiration": 86400},
            "fernet_tokens": {"key_repository": "etc/fernet-keys"},
            "fernet_receipts": {"key_repository": "etc/fernet-keys"},
            "credential": {"key_repository": "etc/fernet-keys"},
        },
        "placement.conf": {
            "placement_database": {**_database(state, "placement"), "sync_on_startup": True},
            "keystone_authtoken": _authtoken(state),
        },
        "glance-api.conf": {
            "DEFAULT": {
                **_NO_BROKER,
                "enabled_backends": "files:file",
                "enabled_import_methods": "[]",
            },
            "database": _database(state, "glance"),
            "glance_store": {"default_backend": "files"},
            "keystone_authtoken": _authtoken(state),
            "paste_deploy": {"flavor": "keystone"},
        },
    }


def _nova(state: State) -> Sections:
    return {
        "DEFAULT": {
            "my_ip": "127.0.0.1",
            "transport_url": state.transport_url,
            # A busy laptop must not look like a failed host.
            "report_interval": 30,
            "service_down_time": 180,
            "rpc_response_timeout": 180,
        },
        "placement": _client(state),
        **(_for_neutron(state) if state.has_neutron else {}),
        "oslo_concurrency": {"lock_path": "$state_path/locks"},
        "oslo_messaging_notifications": {"driver": "noop"},
        "vnc": {"enabled": False},
    }


def _for_neutron(state: State) -> Sections:
    """Neutron deletes a server's port only for a service."""
    return {
        "neutron": _client(state),
        "service_user": {**_client(state), "send_service_user_token": True},
    }


def _controller(state: State) -> Sections:
    system = {key: value for key, value in _client(state).items() if "project" not in key}
    return {
        "DEFAULT": {"host": "controller", "state_path": "run", "allow_resize_to_same_host": True},
        "api_database": _database(state, "nova_api"),
        "database": _database(state, "nova_cell0"),
        "keystone_authtoken": _authtoken(state),
        "oslo_limit": {
            **system,
            "system_scope": "all",
            "endpoint_service_type": "compute",
            "endpoint_region_name": REGION,
        },
        "quota": {"instances": -1, "cores": -1, "ram": -1, "server_group_members": -1},
        "conductor": {"workers": 1},
        "scheduler": {"workers": 2 if state.production else 1},
        # Another cell's computes cannot reach the scheduler's broker.
        **({"filter_scheduler": {"track_instance_changes": False}} if state.second_cell else {}),
    }


def _compute(layout: SandboxFiles, state: State, host: str) -> Sections:
    sections = _real_hypervisor(layout, state, host) if state.real_guests else _fake_libvirt(host)
    sections["DEFAULT"].update(
        transport_url=state.cell_transport_url(state.cell_of(host)),
        vif_plugging_timeout=0,  # No agent reports that a port is plugged.
        host=host,
        compute_driver="libvirt.LibvirtDriver",
    )
    return sections


def _fake_libvirt(host: str) -> Sections:
    return {
        "DEFAULT": {"state_path": f"hosts/{host}", "use_cow_images": False},
        "libvirt": {"images_type": "flat"},
    }


def _real_hypervisor(layout: SandboxFiles, state: State, host: str) -> Sections:
    # A socket's path is limited to 107 bytes.
    socket = Path("/proc/self/cwd", layout.this_host.relative_to(layout.root), libvirtd.SOCKET)
    # nova-compute is root already, so its helper needs neither sudo nor rootwrap.
    privsep = [sys.executable, "-c", "from oslo_privsep import daemon; daemon.helper_main()"]
    return {
        "DEFAULT": {
            "state_path": str(layout.this_host).replace("$", "$$"),
            "my_ip": state.address_of(host),
        },
        "libvirt": {"virt_type": "qemu", "connection_uri": f"qemu+unix:///system?socket={socket}"},
        "nova_sys_admin": {"helper_command": shlex.join(privsep).replace("$", "$$")},
    }
