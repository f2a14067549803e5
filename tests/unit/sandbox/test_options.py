import dataclasses
import pathlib

import testtools

from nvlink_sched import exceptions
from nvlink_sched.model.topology import Topology
from nvlink_sched.sandbox import options
from nvlink_sched.topology import examples, file

EXAMPLES = pathlib.Path(__file__).resolve().parents[3] / "etc" / "topologies"


def hgx_named(*hosts):
    return Topology((dataclasses.replace(examples.hgx().kinds[0], hosts=hosts),))


class TestOptions(testtools.TestCase):
    def test_the_default_is_the_hgx_example(self):
        self.assertEqual(file.load(EXAMPLES / "hgx-h100.yaml"), options.Options().topology)

    def test_a_kind_without_hosts_gets_one(self):
        self.assertEqual(["hgx-h100"], options.Options(options.with_hosts(hgx_named())).hosts)

    def test_refusals(self):
        for said, wanted in (
            ("1 to 32 hosts", {"topology": examples.hgx(33)}),
            ("1 to 32 hosts", {"cpu_hosts": 10**12}),
            ("1 to 32 hosts", {"cpu_hosts": -1}),
            ("Two hosts are named cpu-1", {"topology": hgx_named("cpu-1"), "cpu_hosts": 1}),
            ("cannot simulate a host named", {"topology": hgx_named("../up")}),
            ("No host is named hgx-3", {"plain_hosts": ["hgx-3"]}),
        ):
            error = self.assertRaises(exceptions.Error, options.Options, **wanted)
            self.assertIn(said, str(error))

    def test_stock_text_has_nothing_of_this_project(self):
        stock = options.Options(stock=True)
        for host in (None, "hgx-1"):
            self.assertIn('"name": "h100"', stock.nova_text(host))
            self.assertNotIn("nvlink", stock.nova_text(host).lower())
