"""A cloud with two HGX hosts, three GB200 trays in two cliques, and a host without GPUs."""

import dataclasses
import functools

from nvlink_sched.cloud import connection
from nvlink_sched.model.topology import Topology
from nvlink_sched.sandbox import options
from nvlink_sched.topology import examples
from tests import shell
from tests.sandbox import base

CONTROLLER_CONF = "[scheduler]\nenable_isolated_aggregate_filtering = true\n"


def topology():
    (tray,) = base.topology("nvl72").kinds
    cliques = {"tray-1": "big", "tray-2": "big", "tray-3": "small"}
    trays = dataclasses.replace(tray, hosts=tuple(cliques), cliques=cliques)
    return Topology((*examples.hgx().kinds, trays))


class Steps:
    """Each test begins with the default flavors, and without servers."""

    options = options.Options(
        topology(), cpu_hosts=1, fabric_hook=False, controller_conf=CONTROLLER_CONF
    )

    published = False

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        # Logging in anew for each command would be a third of these tests' time.
        cls.connect = staticmethod(functools.lru_cache(maxsize=None)(connection.connect))

    def setUp(self):
        super().setUp()
        self.patch(connection, "connect", self.connect)
        self.clouds_yaml = self.sandbox.layout.clouds_yaml
        if not self.published:
            models = ",".join(self.options.topology.models)
            self.publish(f"--model {models} --prune --no-isolate --release alpha,beta")
            type(self).published = True
        self.addCleanup(self.delete)

    def cli(self, line, cloud=base.ADMIN, exits=0):
        settings = {"OS_CLIENT_CONFIG_FILE": str(self.clouds_yaml), "OS_CLOUD": cloud}
        result = shell.run(*line.split(), *([] if " -f " in line else ["-f", "json"]), **settings)
        self.assertEqual(exits, result.code, f"{line}\n{result.out}{result.err}")
        return result

    def publish(self, flags="", **how):
        """The action on each thing that did not stay as it was, by name."""
        type(self).published = False
        rows = self.cli(f"flavor publish --apply {flags}", **how).rows
        return {row["name"]: row["action"] for row in rows if row["action"] != "keep"}

    def launch(self, flags, cloud=base.ALICE, **how):
        return self.cli(f"launch job --image sandbox --no-network {flags}", cloud, **how)

    def hosts(self, result):
        return sorted(self.guest(row["id"]).host for row in result.rows)

    def all_servers(self):
        return sorted(server.id for server in self.admin.compute.servers(all_projects=True))
