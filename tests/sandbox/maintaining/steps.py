"""A cloud with a queue and three hosts, whose windows and dead hosts end with each test."""

import dataclasses
import datetime

from nvlink_sched.model.topology import Topology
from nvlink_sched.sandbox import cloud as sandbox_cloud
from nvlink_sched.topology import examples
from tests.sandbox import base
from tests.sandbox.queueing import steps

HOSTS = ("gpu-01", "gpu-02", "gpu-03")
TOPOLOGY = Topology((dataclasses.replace(examples.hgx().kinds[0], hosts=HOSTS),))


def from_now(seconds):
    at = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=seconds)
    return f"{at:%Y-%m-%dT%H:%M:%SZ}"


class WindowSteps:
    def stages(self):
        return {row["host"]: row["stage"] for row in self.cli("maintenance list").rows}

    def reach(self, **stages):
        """Wait until the windows have exactly these hosts, in these stages."""
        wanted = {host.replace("_", "-"): stage for host, stage in stages.items()}
        try:
            base.wait_for(lambda: self.stages() == wanted, wanted, steps.PATIENCE_S)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.cli('maintenance list').rows}") from None

    def window(self, line, **how):
        name = line.split()[0]
        self.addCleanup(self.end_window, name)
        return self.cli(f"maintenance create {line} --apply", **how)

    def end_window(self, name):
        if any(row["name"] == name for row in self.cli("maintenance list").rows):
            self.cli(f"maintenance delete {name} --apply")
        base.wait_for(lambda: "maintenance" not in self.states().values(), "the hosts to return")
        base.wait_for(lambda: "disabled" not in self.states().values(), "Placement to follow")

    def states(self):
        return {row["host"]: row["state"] for row in self.cli("host list").rows}

    def announced(self, server):
        return self.admin.compute.get_server(server).metadata.get("nvlink_maintenance")


class Steps(WindowSteps, steps.Steps):
    options = steps.with_queue(
        TOPOLOGY,
        f"{steps.IMPATIENT}activity_seconds = 1",
        controller_conf="[DEFAULT]\nservice_down_time = 40",
        compute_conf="[DEFAULT]\nreport_interval = 5",
    )

    def power_off(self, host):
        self.sandbox.stop(sandbox_cloud.compute(host))
        self.addCleanup(self.power_on, host)

    def power_on(self, host):
        self.sandbox.restart(sandbox_cloud.compute(host))

        def has_tidied_up():
            return not list(self.admin.compute.migrations(status="done", source_compute=host))

        self.until(has_tidied_up, "the host to drop its evacuated servers")
        self.force_down(host, False)
        self.until(lambda: self.states()[host] == "up", "the host to be in service")
