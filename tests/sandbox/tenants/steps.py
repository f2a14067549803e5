"""A cloud with two HGX hosts, three GB200 trays in two cliques, and a host without GPUs."""

import dataclasses

from nvlink_sched.model.topology import Topology
from nvlink_sched.sandbox import options
from tests import shell
from tests.sandbox import base

CONTROLLER_CONF = """
[scheduler]
enable_isolated_aggregate_filtering = true
[quota]
driver = nova.quota.UnifiedLimitsDriver
unified_limits_resource_strategy = require
unified_limits_resource_list =
"""


def _topology():
    (tray,) = base.topology("nvl72").kinds
    cliques = {"tray-1": "big", "tray-2": "big", "tray-3": "small"}
    trays = dataclasses.replace(tray, hosts=tuple(cliques), cliques=cliques)
    return Topology((*options.hgx().kinds, trays))


class Steps:
    """What the stories about flavors, launches and projects share."""

    options = options.Options(
        _topology(), cpu_hosts=1, fabric_hook=False, controller_conf=CONTROLLER_CONF
    )

    def setUp(self):
        super().setUp()
        self.clouds_yaml = self.sandbox.layout.clouds_yaml
        self.addCleanup(self.tidy)

    def tidy(self):
        self.delete()
        self.publish("--prune --no-isolate --release alpha,beta")

    def cli(self, line, cloud=base.ADMIN, exits=0):
        settings = {"OS_CLIENT_CONFIG_FILE": str(self.clouds_yaml), "OS_CLOUD": cloud}
        result = shell.run(*line.split(), *([] if " -f " in line else ["-f", "json"]), **settings)
        self.assertEqual(exits, result.code, f"{line}\n{result.out}{result.err}")
        return result

    def publish(self, flags="", **how):
        """The action on each thing that did not stay as it was, by name."""
        rows = self.cli(f"flavor publish --apply {flags}", **how).rows
        return {row["name"]: row["action"] for row in rows if row["action"] != "keep"}

    def launch(self, flags, cloud=base.ALICE, **how):
        return self.cli(f"launch job --image sandbox --no-network {flags}", cloud, **how)

    def hosts(self, result):
        return sorted(self.guest(row["id"]).host for row in result.rows)

    def all_servers(self):
        return sorted(server.id for server in self.admin.compute.servers(all_projects=True))
