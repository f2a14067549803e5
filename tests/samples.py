"""Real output of real GPU hosts, where it lies beside this checkout. Tests skip without it."""

import functools
import pathlib
import re
import unittest

from nvlink_sched.topology import readers, survey
from nvlink_sched.topology.assembly import assemble, host_kinds

FOLDER = pathlib.Path(__file__).resolve().parents[2] / "shared" / "samples"
HGX_LSPCI = "hosts/hgx-h100-lspci-vvv.txt"
HGX_QUERY = "hosts/hgx-h100-query.xml"


def path(name):
    if not FOLDER.is_dir():
        raise unittest.SkipTest("Real tool output is not beside this checkout.")
    return FOLDER / name


def hgx_h100_outputs():
    """The text of `lspci -vvv` and of `nvidia-smi -q -x` for one HGX H100 with ConnectX-7 NICs.

    The two samples are from different servers, so the second gets the first's GPU addresses, in
    order. That makes the module ids, and so the sets, those of another real HGX H100.
    """
    lspci, query = path(HGX_LSPCI).read_text(), path(HGX_QUERY).read_text()
    ours = re.findall(r"(?m)^(\S+) 3D controller", lspci)
    theirs = re.findall(r'<gpu id="00000000:([^"]+)"', query)
    moved = dict(zip(theirs, ours))
    return lspci, re.sub("|".join(map(re.escape, theirs)), lambda found: moved[found[0]], query)


@functools.lru_cache(maxsize=None)
def hgx_h100(*hosts):
    """That host as an imported topology: sets of 2, 4 and 8, and eight rails with a `cx7` each."""
    found = survey.Survey(warn=lambda message: None)
    for name, text in zip((HGX_LSPCI, HGX_QUERY), hgx_h100_outputs()):
        readers.read(text, name, found)
    return host_kinds.collapse(
        assemble.kind(found, host, assemble.Choices()) for host in hosts or ("hgx-1",)
    )
