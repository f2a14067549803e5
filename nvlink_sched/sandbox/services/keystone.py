"""Keystone, with the sandbox's users and catalog."""

from __future__ import annotations

import uuid
from typing import Any

from cryptography import fernet
from keystone import server
from keystone.cmd import bootstrap
from keystone.common import provider_api
from keystone.common.sql import upgrades
from keystone.server import backends
from keystone.server.flask import application, core

from nvlink_sched.sandbox.layout import REGION, USERS, SandboxFiles, State
from nvlink_sched.sandbox.services import common

_CATALOG = {
    "nova-api": "compute",
    "glance": "image",
    "placement": "placement",
    "neutron": "network",
    "nvlink-queue": "nvlink-queue",
}
_APIS = provider_api.ProviderAPIs


def serve(layout: SandboxFiles) -> None:
    server.configure(config_files=[f"{common.ROOT}/etc/keystone.conf"])
    keys = layout.etc / "fernet-keys"
    if keys.exists():
        backends.load_backends()
    else:
        keys.mkdir()
        for number in "01":
            (keys / number).write_bytes(fernet.Fernet.generate_key())
        common.create_databases(layout, "keystone")
        upgrades.offline_sync_database_to_version()
        _populate(layout.load())
    app = core.setup_app_middleware(application.application_factory("public"))
    # Keystone loads its policy during the first request, and refuses other requests meanwhile.
    common.serve(layout, "keystone", app, threads=1)


def _populate(state: State) -> None:
    seed = bootstrap.Bootstrapper()
    seed.admin_username = seed.project_name = seed.admin_role_name = "admin"
    seed.admin_password = state.passwords["admin"]
    seed.immutable_roles = True
    seed.region_id = REGION
    seed.service_name = "keystone"
    seed.public_url = seed.internal_url = state.url("keystone")
    seed.bootstrap()

    for name in ("alice", "bob"):
        _add_user(state, name, seed.member_role_id)
    service = _add_user(state, "service", seed.admin_role_id, seed.service_role_id)
    if "nvlink-queue" in state.ports:
        _add_user(state, "queue", seed.admin_role_id)
    # Nova reads unified limits with a system-scoped token.
    _APIS.assignment_api.create_system_grant_for_user(service, seed.reader_role_id)

    for name, kind in _CATALOG.items():
        if name not in state.ports:
            continue
        service = _create(
            _APIS.catalog_api.create_service, name=name.replace("-api", ""), type=kind
        )
        for interface in ("public", "internal"):
            _create(
                _APIS.catalog_api.create_endpoint,
                service_id=service,
                interface=interface,
                region_id=REGION,
                url=state.url(name),
            )


def _add_user(state: State, name: str, *roles: str) -> str:
    project = _create(_APIS.resource_api.create_project, name=USERS[name], domain_id="default")
    user = _APIS.identity_api.create_user(
        {"name": name, "domain_id": "default", "password": state.passwords[name], "enabled": True}
    )
    for role in roles:
        _APIS.assignment_api.add_role_to_user_and_project(user["id"], project, role)
    return str(user["id"])


def _create(method: Any, **fields: str) -> str:
    new_id = uuid.uuid4().hex
    method(new_id, {"id": new_id, "enabled": True, **fields})
    return new_id
