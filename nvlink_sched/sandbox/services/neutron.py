"""Neutron's API with ML2. There are no agents: only real guests' ports carry traffic."""

from __future__ import annotations

import importlib
import os
from typing import Any

import sqlalchemy
from neutron_lib import constants, exceptions
from neutron_lib.api.definitions import portbindings
from neutron_lib.plugins.ml2 import api
from oslo_service import backend

from nvlink_sched.files import atomic
from nvlink_sched.sandbox.layout import NETWORK, SandboxFiles
from nvlink_sched.sandbox.services import common


class BindAnywhere(api.MechanismDriver):
    """ML2's mechanism driver ``nvlink_sandbox``."""

    connectivity = portbindings.CONNECTIVITY_L2

    def initialize(self) -> None:
        """There is no switch to set up."""

    def bind_port(self, context: Any) -> None:
        if context.current[portbindings.VNIC_TYPE] == portbindings.VNIC_NORMAL:
            segment = context.segments_to_bind[0][api.ID]
            details = {portbindings.CAP_PORT_FILTER: True}
            active = constants.PORT_STATUS_ACTIVE
            context.set_binding(segment, portbindings.VIF_TYPE_OVS, details, status=active)

    def create_network_precommit(self, context: Any) -> None:
        layout = SandboxFiles()
        if layout.load().real_guests and layout.ready("finish").exists():
            raise exceptions.BadRequest(  # type: ignore[no-untyped-call]
                resource="network", msg=f"real guests have only the network `{NETWORK}`"
            )

    def update_port_postcommit(self, context: Any) -> None:
        """Tell the DHCP server of real guests. Each port is updated when it is bound."""
        port, folder = context.current, SandboxFiles().dhcp_hosts
        if folder.exists():
            lines = (f"{port['mac_address']},{ip['ip_address']}\n" for ip in port["fixed_ips"])
            atomic.write(folder / port["id"], next(lines, ""))

    def delete_port_postcommit(self, context: Any) -> None:
        (SandboxFiles().dhcp_hosts / context.current["id"]).unlink(missing_ok=True)


def serve(layout: SandboxFiles) -> None:
    # Neutron's modules pick their concurrency as they are imported.
    backend.init_backend(backend.BackendType.THREADING)
    from neutron.db.migration.models import head

    common.create_databases(layout, "neutron")
    # Neutron's migrations do not run on SQLite.
    head.get_metadata().create_all(sqlalchemy.create_engine(layout.load().database_url("neutron")))
    os.environ["OS_NEUTRON_CONFIG_DIR"] = f"{common.ROOT}/etc"
    os.environ["OS_NEUTRON_CONFIG_FILES"] = "neutron.conf"
    common.serve(layout, "neutron", importlib.import_module("neutron.wsgi.api").application)
