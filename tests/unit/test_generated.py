"""Generated files are up to date. `tox -e genconfig` writes them."""

import pathlib

import testtools

from nvlink_sched import conf
from tools import reference

ROOT = pathlib.Path(__file__).parents[2]


class Generated(testtools.TestCase):
    def test_reference(self):
        self.assertEqual(reference.render() + "\n", (ROOT / "docs/reference.md").read_text())

    def test_sample_config_has_every_option(self):
        sample = (ROOT / "etc/nova-nvlink.conf.sample").read_text()
        ((_, options),) = conf.list_opts()
        named = [line[1:].split(" =")[0] for line in sample.splitlines() if line[1:2].islower()]
        self.assertEqual([option.name for option in options], [n for n in named if "]" not in n])
