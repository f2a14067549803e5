"""A large fleet, made by copying one real host's rows: a thousand computes would not start."""

import json
import uuid

import sqlalchemy as sa
from nova.db.main import api as main_db
from nova.db.main import models as nova_models
from placement import db_api as placement_db
from placement.db.sqlalchemy import models

from nvlink_sched.model import traits as names


def _rows(connection, table, where):
    return [dict(row) for row in connection.execute(sa.select(table).where(where)).mappings()]


def _copy(row, **changes):
    return {**{key: value for key, value in row.items() if key != "id"}, **changes}


class Fleet:
    """Copies of a host. Nova schedules to them, but nothing can boot there."""

    def __init__(self, cloud, template):
        self.cloud, self.template, self.kind = cloud, template, cloud.kinds[template]
        by_address = cloud.providers(template)
        self.index = {by_address[gpu.address]: gpu.index for gpu in self.kind.unsliced.gpus}
        """Each GPU's index, by provider UUID."""
        self._original = dict(self.index)
        tree = f"/resource_providers?in_tree={cloud.compute_rp_uuids[template]}"
        listed = cloud.placement.get(tree, version="1.14").body["resource_providers"]
        self._tree = [each["uuid"] for each in listed]
        self.size = 0
        self.names = {}
        """Each copy's name, by its root provider's UUID."""

    def add(self, taken_by_host, clique=None):
        """One more host for each set of taken GPU indices. Returns their names."""
        plans, root = [], self.cloud.compute_rp_uuids[self.template]
        for taken in taken_by_host:
            self.size += 1
            uuids = {each: str(uuid.uuid4()) for each in self._tree}
            self.index.update((uuids[each], index) for each, index in self._original.items())
            held = {each for each, index in self._original.items() if index in taken}
            plans.append((f"{self.template}-copy{self.size}", uuids, held))
            self.names[uuids[root]] = plans[-1][0]
        marks = [names.fact(names.CLIQUE, clique)] if clique else []
        for mark in marks:
            self.cloud.placement.put(f"/traits/{mark}", {}, version="1.6")
        with placement_db.get_placement_engine().begin() as connection:
            self._in_placement(connection, plans, marks)
        with self.cloud.cell_of(self.template) as in_cell:
            engine = main_db.get_engine(context=in_cell)
        with engine.begin() as connection:
            self._in_nova(connection, plans)

        # As in a cloud that has been up for a while: each compute has reported its servers.
        known = self.cloud.scheduler.manager.host_manager._instance_info
        known.update((name, {"instances": {}, "updated": True}) for name, _, _ in plans)
        return [name for name, _, _ in plans]

    def _in_placement(self, connection, plans, gpu_marks):
        providers = models.ResourceProvider.__table__
        inventories, traits = models.Inventory.__table__, models.ResourceProviderTrait.__table__
        tree = _rows(connection, providers, providers.c.uuid.in_(list(plans[0][1])))
        tree.sort(key=lambda row: row["id"])
        old_ids = [row["id"] for row in tree]
        aggregates = models.ResourceProviderAggregate.__table__
        owned = {
            table: _rows(connection, table, table.c.resource_provider_id.in_(old_ids))
            for table in (inventories, traits, aggregates)
        }
        known = models.Trait.__table__
        a_row = owned[traits][0]
        owned[traits] += [
            _copy(a_row, trait_id=mark["id"], resource_provider_id=row["id"])
            for mark in _rows(connection, known, known.c.name.in_(gpu_marks))
            for row in tree
            if row["uuid"] in self._original
        ]
        last = connection.execute(sa.select(sa.func.max(providers.c.id))).scalar()
        new = {table: [] for table in (providers, *owned, models.Allocation.__table__)}
        for name, uuids, held in plans:
            ids = {old: last + offset for offset, old in enumerate(old_ids, 1)}
            last += len(ids)
            new[providers] += [
                _copy(
                    row,
                    id=ids[row["id"]],
                    uuid=uuids[row["uuid"]],
                    name=row["name"].replace(self.template, name),
                    root_provider_id=ids[row["root_provider_id"]],
                    parent_provider_id=ids.get(row["parent_provider_id"]),
                )
                for row in tree
            ]
            for table, rows in owned.items():
                new[table] += [
                    _copy(row, resource_provider_id=ids[row["resource_provider_id"]])
                    for row in rows
                ]
            held_ids = {row["id"] for row in tree if row["uuid"] in held}
            new[models.Allocation.__table__] += [
                {
                    "resource_provider_id": ids[row["resource_provider_id"]],
                    "resource_class_id": row["resource_class_id"],
                    "consumer_id": str(uuid.uuid4()),
                    "used": 1,
                }
                for row in owned[inventories]
                if row["resource_provider_id"] in held_ids
            ]
        for table, rows in new.items():
            if rows:
                connection.execute(table.insert(), rows)

    def _in_nova(self, connection, plans):
        services, nodes = nova_models.Service.__table__, nova_models.ComputeNode.__table__
        (node,) = _rows(connection, nodes, nodes.c.host == self.template)
        (service,) = _rows(connection, services, services.c.id == node["service_id"])
        for name, uuids, held in plans:
            row = _copy(service, host=name, uuid=str(uuid.uuid4()), disabled=False)
            (service_id,) = connection.execute(services.insert(), row).inserted_primary_key
            stats = json.loads(node["pci_stats"])
            pools = stats["nova_object.data"]["objects"]
            pools[:] = [p for p in pools if p["nova_object.data"]["tags"]["rp_uuid"] not in held]
            for tags in (pool["nova_object.data"]["tags"] for pool in pools):
                tags["rp_uuid"] = uuids[tags["rp_uuid"]]
            identity = {"host": name, "hypervisor_hostname": name, "uuid": uuids[node["uuid"]]}
            row = _copy(node, service_id=service_id, pci_stats=json.dumps(stats), **identity)
            connection.execute(nodes.insert(), row)
