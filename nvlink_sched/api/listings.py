"""``GET /nvlink/aliases`` and ``/nvlink/cells``, which list what no route of Nova's shows."""

from __future__ import annotations

import nova.conf
from nova import objects
from nova.pci import request as pci_request
from oslo_serialization import jsonutils

from nvlink_sched import aliases
from nvlink_sched.api import policy
from nvlink_sched.conf import policies
from nvlink_sched.model import specs
from nvlink_sched.nova_common.types import Context


def pci_aliases(context: Context) -> dict[str, object]:
    policy.allows(context, policies.ALIASES, context.project_id)
    names = {jsonutils.loads(line)["name"].strip() for line in nova.conf.CONF.pci.alias}
    entries = []
    # No flavor can name an alias that has one of the separators in its name.
    for name in sorted(name for name in names if not {",", ":"} & set(name)):
        flavor = objects.Flavor(extra_specs={specs.ALIAS: f"{name}:1"})
        alias = aliases.alias_of(pci_request.get_pci_requests_from_flavor(flavor).requests[0])
        entries.append(
            {
                "name": name,
                "resource_class": alias.resource_class,
                "traits": sorted(alias.required),
                "is_gpu": alias.is_gpu,
            }
        )
    return {"aliases": entries}


def hosts_by_cell(context: Context) -> dict[str, object]:
    policy.allows(context, policies.CELLS, context.project_id)
    cells = []
    for cell in objects.CellMappingList.get_all(context):
        hosts = sorted(m.host for m in objects.HostMappingList.get_by_cell_id(context, cell.id))
        if hosts:
            cells.append({"id": cell.uuid, "hosts": hosts})
    return {"cells": cells}
