"""Nova's services, each through its own entry point and on its own nova.conf."""

from __future__ import annotations

import functools
import importlib
import io
import os
import sys
import uuid
from typing import Any, Callable

import sqlalchemy
from keystoneauth1 import session
from keystoneauth1.identity import v3
from neutronclient.common import exceptions as neutron_exceptions
from nova import config, context, objects, policy, service
from nova.api.openstack import wsgi_app
from nova.cmd import compute as compute_command
from nova.cmd import conductor as conductor_command
from nova.cmd import scheduler as scheduler_command
from nova.db import migration
from nova.network import model, neutron
from nova.objects import host_mapping

from nvlink_sched import exceptions
from nvlink_sched.sandbox import configs
from nvlink_sched.sandbox.layout import IMAGE, NETWORK, SUBNET, SandboxFiles
from nvlink_sched.sandbox.real import network as guest_network
from nvlink_sched.sandbox.services import common, hypervisor, real_hypervisor, rpc


def set_up(layout: SandboxFiles) -> None:
    """Create the databases and the cells."""
    state = layout.load()
    common.create_databases(layout, "nova_api", "nova_cell0", *(f"nova_{c}" for c in state.cells))
    config.parse_args(_argv(layout))
    admin = context.get_admin_context()
    migration.db_sync(database="api")
    for name, cell_id, transport_url in (
        ("cell0", objects.CellMapping.CELL0_UUID, "none:///"),
        *((name, str(uuid.uuid4()), state.cell_transport_url(name)) for name in state.cells),
    ):
        cell = objects.CellMapping(
            admin,
            name=name,
            uuid=cell_id,
            transport_url=transport_url,
            database_connection=state.database_url(f"nova_{name}"),
        )
        cell.create()
        with context.target_cell(admin, cell) as in_cell:
            migration.db_sync(context=in_cell)
    layout.ready("nova-setup").touch()


def finish(layout: SandboxFiles) -> None:
    """Map the computes to their cells, upload the image, and make the network."""
    state = layout.load()
    config.parse_args(_argv(layout))
    host_mapping.discover_hosts(context.get_admin_context())

    admin = session.Session(v3.Password(**configs.login(state, "admin")))
    providers = admin.get(f"{state.url('placement')}/resource_providers").json()
    reported = {each["name"] for each in providers["resource_providers"] if each["generation"]}
    if unreported := set(state.hosts) - reported:
        host = unreported.pop()
        # nova-compute logs such a failure, and keeps running.
        log = layout.log(f"nova-compute@{host}")
        raise exceptions.Error(f"{host} did not report its resources. See {log}.")

    images = f"{state.url('glance')}/v2/images"
    disk_format = "qcow2" if state.real_guests else "raw"
    fields = {"disk_format": disk_format, "container_format": "bare", "visibility": "public"}
    image = admin.post(images, json={"name": IMAGE, **fields}).json()
    octets = {"Content-Type": "application/octet-stream"}
    with (
        layout.guest_image.open("rb") if state.real_guests else io.BytesIO(hypervisor.DISK)
    ) as disk:
        admin.put(f"{images}/{image['id']}/file", data=disk, headers=octets)
    if state.has_neutron:
        network_api = f"{state.url('neutron')}/v2.0"
        network = {"name": NETWORK, "shared": True}
        made = admin.post(f"{network_api}/networks", json={"network": network}).json()
        subnet = {"network_id": made["network"]["id"], "ip_version": 4, "cidr": SUBNET}
        admin.post(f"{network_api}/subnets", json={"subnet": subnet})
    layout.ready("finish").touch()


def api(layout: SandboxFiles) -> None:
    os.environ["OS_NOVA_CONFIG_DIR"] = f"{common.ROOT}/etc"
    application = wsgi_app.init_application("osapi_compute", "nova-api")
    policy.init()  # Left to the first requests, they would race for it.
    common.serve(layout, "nova-api", application)


def metadata(layout: SandboxFiles) -> None:
    os.environ["OS_NOVA_CONFIG_DIR"] = f"{common.ROOT}/etc"
    application = wsgi_app.init_application("metadata", "nova-api-metadata")
    common.serve(layout, "nova-metadata", application, for_guests_at=guest_network.METADATA)


def conductor(layout: SandboxFiles, cell: str | None = None) -> None:
    """Without a cell: the controllers' conductor, which is the first cell's too."""
    state = layout.load()
    os.environ["OS_DATABASE__CONNECTION"] = state.database_url(f"nova_{cell or 'cell1'}")
    os.environ["OS_DEFAULT__TRANSPORT_URL"] = state.cell_transport_url(cell or "cell1")
    _run(layout, f"nova-conductor@{cell}" if cell else "nova-conductor", conductor_command)


def scheduler(layout: SandboxFiles) -> None:
    _run(layout, "nova-scheduler", scheduler_command)


def compute(layout: SandboxFiles, host: str) -> None:
    if layout.load().real_guests:
        real_hypervisor.connect(layout, host)
    else:
        hypervisor.simulate(layout, host)
    if host in layout.load().plain_hosts:
        # This holds even after the host's nova.conf has been rendered again.
        os.environ["OS_NVLINK__COMPUTE_PLUGIN"] = "false"
    _run(layout, f"nova-compute@{host}", compute_command, host)


def _argv(layout: SandboxFiles, host: str | None = None) -> list[str]:
    conf = layout.nova_conf(host).relative_to(layout.root)
    return [sys.argv[0], "--config-file", f"{common.ROOT}/{conf}"]


def _run(layout: SandboxFiles, name: str, command: Any, host: str | None = None) -> None:
    start, serve = service.Service.start, service.serve

    @functools.wraps(start)
    def start_and_mark_ready(self: Any) -> None:
        start(self)
        layout.ready(name).touch()

    def serve_in_place(server: Any, workers: int, no_fork: bool = False) -> None:
        # A parent would only restart a lone worker for ever, and hide why it fails.
        serve(server, workers=workers, no_fork=no_fork or workers == 1)

    service.Service.start, service.serve = start_and_mark_ready, serve_in_place
    sys.argv = _argv(layout, host)
    command.main()


class _EmptyNeutron:
    def __getattr__(self, method: str) -> Callable[..., Any]:
        verb, _, resource = method.partition("_")

        def call(*_: object, **__: object) -> Any:
            if verb == "list":
                return {resource: []}
            if resource == "quota":
                return {"quota": {}}
            not_found = neutron_exceptions.NotFound
            if resource == "port":
                not_found = neutron_exceptions.PortNotFoundClient
            raise not_found(message="The sandbox has no network service.", status_code=404)

        return call


def _replace_neutron() -> None:
    """Let Nova run without Neutron: there are no networks, and a server gets no port."""
    neutron.get_client = lambda *_, **__: _EmptyNeutron()
    # Clients ask for "auto" when no network is named.
    neutron.API._can_auto_allocate_network = lambda *_: True
    neutron.API.allocate_for_instance = lambda *_, **__: model.NetworkInfo()


rpc.install()
if not SandboxFiles().load().has_neutron:
    _replace_neutron()
for _module in ("compute.manager", "conductor.manager", "db.api.models", "db.main.models"):
    importlib.import_module(f"nova.{_module}")
sqlalchemy.orm.configure_mappers()
