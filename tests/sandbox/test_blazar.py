"""Real Blazar and its scheduler filter, beside the plugin and the queue."""

import datetime
import importlib.util
import sys

from nvlink_sched.sandbox import configs
from nvlink_sched.topology import examples
from tests.sandbox import base
from tests.sandbox.queueing import steps

FILTERS = """
[filter_scheduler]
available_filters = blazarnova.scheduler.filters.blazar_filter.BlazarFilter
enabled_filters = NVLinkFilter,ComputeFilter,BlazarFilter,PciPassthroughFilter,NUMATopologyFilter
"""
CONF = """
[DEFAULT]
host = controller
transport_url = fake:/
os_auth_port = {port}
os_auth_prefix = v3
os_auth_version =
os_admin_username = {username}
os_admin_password = {password}
os_admin_project_name = {project_name}
[manager]
plugins = physical.host.plugin
[database]
connection = sqlite:///db/blazar.sqlite?timeout=120
[oslo_messaging_notifications]
driver = noop
[keystone_authtoken]
auth_type = password
"""


class TestBlazar(steps.Steps, base.SandboxTestCase):
    options = steps.with_queue(examples.hgx(), controller_conf=FILTERS)

    @classmethod
    def setUpClass(cls):
        if not (importlib.util.find_spec("blazar") and importlib.util.find_spec("blazarnova")):
            raise cls.skipException("The blazar extra is not installed.")
        super().setUpClass()
        sandbox = cls.sandbox
        state = sandbox.state
        state.ports["blazar"] = sandbox.reserve_port()
        sandbox.layout.save(state)
        login = configs.login(state, "service")
        text = CONF.format(port=state.ports["keystone"], **login)
        text += "".join(f"{key} = {value}\n" for key, value in login.items())
        (sandbox.layout.etc / "blazar.conf").write_text(text)
        program = [sys.executable, "-m", "tests.sandbox.blazar_service"]
        sandbox.run_program("blazar", program, {"PYTHONPATH": str(base.ROOT)})
        cls.url = f"{state.url('blazar')}/v1"

    def blazar(self, method, path, cloud=base.ADMIN, **body):
        session = self.connections[cloud].session
        return session.request(f"{self.url}{path}", method, json=body or None).json()

    def lease(self, **reservation):
        """The reservation's id, once its lease is active."""
        end = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(hours=1)
        period = {"start_date": "now", "end_date": f"{end:%Y-%m-%d %H:%M}", "events": []}
        lease = self.blazar(
            "POST", "/leases", base.ALICE, name="l", reservations=[reservation], **period
        )
        path = f"/leases/{lease['lease']['id']}"
        self.until(lambda: self.blazar("GET", path)["lease"]["status"] == "ACTIVE", "the lease")
        return lease["lease"]["reservations"][0]["id"]

    def test_leases(self):
        self.admin.compute.create_aggregate(name="freepool")
        self.blazar("POST", "/os-hosts", name="hgx-2")

        wanted = {"min": 1, "max": 1, "hypervisor_properties": "", "resource_properties": ""}
        reservation = self.lease(resource_type="physical:host", **wanted)
        hints = {"reservation": reservation}
        leased = [self.boot(f"gpu.h100.x{n}", base.ALICE, scheduler_hints=hints) for n in (2, 4)]
        for server, size in zip(leased, (2, 4)):
            self.assertOnOneGroup(server, size)
            self.assertEqual("hgx-2", self.guest(server).host)
        (server,) = self.run_job("whole", "--gpus 8", base.BOB).servers
        self.assertEqual("hgx-1", self.guest(server).host)
        self.job(self.submit("single", "--gpus 1", base.BOB), reason="gpus")
        self.assertEqual([], self.held("hgx-2"))
        self.assertEqual([], self.cli("doctor").rows)
