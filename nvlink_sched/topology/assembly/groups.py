"""Derive a host's sets and meshes from its links and partitions. Nothing here guesses."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Mapping, Sequence

import networkx

from nvlink_sched import exceptions
from nvlink_sched.model import topology as model
from nvlink_sched.topology import names
from nvlink_sched.topology import survey as surveys
from nvlink_sched.topology.assembly import join
from nvlink_sched.topology.hardware import gpu_products

_FMPM = "`fmpm -l` from Fabric Manager in shared NVSwitch mode"


@dataclasses.dataclass
class DerivedGroups:
    sets: set[tuple[int, ...]] = dataclasses.field(default_factory=set)
    meshes: set[tuple[int, ...]] = dataclasses.field(default_factory=set)
    notes: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class SurveyedHost:
    survey: surveys.Survey
    gpus: Mapping[int, surveys.Sighting]
    products: Mapping[int, gpu_products.Product]
    matrix: surveys.Matrix | None
    has_hidden_gpus: bool

    def by_model(self) -> list[list[int]]:
        found: dict[str, list[int]] = {}
        for index, product in self.products.items():
            found.setdefault(product.model, []).append(index)
        return list(found.values())


def derive(host: SurveyedHost, whole_host: bool) -> DerivedGroups:
    groups = DerivedGroups()
    if host.survey.partitions:
        groups.sets = _partition_sets(host)
        groups.notes.append("The sets are Fabric Manager's partitions.")
    elif host.matrix:
        for members in host.by_model():
            _from_links(host, host.matrix, members, groups)
    elif _is_nvswitch_board(host):
        _board_sets(host, list(host.gpus), host.gpus[min(host.gpus)].place, groups)
    elif len(host.gpus) > 1:
        amd = any(gpu.vendor_id == surveys.AMD for gpu in host.gpus.values())
        command = "rocm-smi --showtopo" if amd else "nvidia-smi topo -m"
        raise exceptions.Error(f"No input has the links. Add the output of `{command}`.")

    for group in groups.sets:
        if len({host.products[index].model for index in group}) > 1:
            raise exceptions.Error(f"GPUs {names.ranges(group)} mix models. {join.ONE_HOST}")
    if whole_host and host.has_hidden_gpus:
        raise exceptions.Error("--whole-host needs all of the host's GPUs, and some are hidden.")
    if not whole_host or host.survey.partitions:
        return groups
    for members in host.by_model():
        if len(members) > 1 and tuple(members) not in groups.sets | groups.meshes:
            groups.sets.add(tuple(members))
            groups.notes.append(
                f"GPUs {names.ranges(members)} are a set by --whole-host, not by their links."
            )
    return groups


def _is_nvswitch_board(host: SurveyedHost) -> bool:
    """Whether the PCI bus alone shows how the GPUs are linked."""
    first, *others = host.products.values()
    return host.survey.has_nvswitch and first.sxm_links > 0 and set(others) == {first}


def _from_links(
    host: SurveyedHost, matrix: surveys.Matrix, members: list[int], groups: DerivedGroups
) -> None:
    graph: Any = networkx.Graph()
    graph.add_nodes_from(members)
    graph.add_edges_from(pair for pair in matrix.links if set(pair) <= set(members))
    # A graph can have exponentially many cliques, so stop counting at the limit.
    linked = (tuple(sorted(clique)) for clique in networkx.find_cliques(graph) if clique[1:])
    cliques = list(itertools.islice(linked, model.MAX_GROUPS + 1))
    if len(cliques) > model.MAX_GROUPS:
        raise matrix.rows[members[0]].error(
            f"these links give more than the limit of {model.MAX_GROUPS} groups on one host."
        )

    if matrix.vendor_id == surveys.NVIDIA and _switched(host, matrix, members, cliques):
        # While models are unknown, a GPU with no link beside a full board may be a display card.
        board = [index for index in members if graph.degree[index]]
        known = host.products[members[0]].model
        _behind_switch(host, matrix, members if known or len(board) < 8 else board, groups)
        return
    groups.meshes.update(cliques)
    if networkx.is_connected(graph) and len(cliques) > 1 and not host.has_hidden_gpus:
        groups.sets.add(tuple(members))


def _switched(
    host: SurveyedHost,
    matrix: surveys.Matrix,
    members: list[int],
    cliques: Sequence[tuple[int, ...]],
) -> bool:
    """Whether GPUs are behind NVSwitches.

    A board that has lost a GPU must not pass for a mesh of seven, so the count of eight is not
    the only evidence.
    """
    product = host.products[members[0]]
    gpus = [host.gpus[index] for index in members]
    if product.on_trays:
        return False
    if (cliques or product.sxm_links or not product.is_known) and host.survey.has_nvswitch:
        return len(members) > 1
    is_a_tray = not product.is_known and len(members) <= 4 and all(gpu.clique for gpu in gpus)
    if any(gpu.switched for gpu in gpus) and not is_a_tray:
        return len(members) > 1
    if product.sxm_links and len(members) > 4:
        return True
    for clique in cliques:
        # Through a switch, every pair shows all of a GPU's links. Without a switch, a GPU's links
        # are divided between its peers.
        width = min(matrix.links[pair] for pair in itertools.combinations(clique, 2))
        # NVML does not tell how many links a pair has, which makes the width 0.
        if len(clique) >= 8 or (len(clique) > 4 and not 0 < width < 6):
            return True
        if len(clique) > 2 and width == product.sxm_links > 0:
            return True
    return False


def _behind_switch(
    host: SurveyedHost, matrix: surveys.Matrix, board: list[int], groups: DerivedGroups
) -> None:
    for one, other in itertools.combinations(board, 2):
        if not matrix.linked(one, other):
            raise matrix.rows[one].error(
                f"these GPUs are behind NVSwitches, but row GPU{one}, column GPU{other} shows no "
                f"NVLink. Turn MIG off and start Fabric Manager, or add {_FMPM}."
            )
    _board_sets(host, board, matrix.rows[board[0]], groups)


def _board_sets(
    host: SurveyedHost, board: list[int], place: surveys.Place, groups: DerivedGroups
) -> None:
    if host.has_hidden_gpus or len(board) in (3, 5, 6, 7):
        raise place.error(
            f"these {len(board)} GPUs are behind NVSwitches, and the rest of their board is "
            f"missing. Bring those GPUs back, or add {_FMPM}."
        )

    product = host.products[board[0]]
    by_module = {host.gpus[index].module_id: index for index in board}
    if product.partitions and len(board) == 8 and set(by_module) == set(range(1, 9)):
        for modules in product.partitions:
            groups.sets.add(tuple(sorted(by_module[module] for module in modules)))
        groups.notes.append(
            f"The sets come from the module ids and the built-in table of the HGX "
            f"{product.model.upper()} board. To confirm them, add {_FMPM}."
        )
    else:
        groups.sets.add(tuple(board))
        table = ", or on a Hopper board the whole of `nvidia-smi -q`"
        groups.notes.append(
            f"Warning: GPUs {names.ranges(board)} are behind NVSwitches, whose partitions the "
            "links do not show, so they are a set only all together. For the smaller sets add "
            f"{_FMPM}{table if product.partitions or not product.model else ''}."
        )


def _partition_sets(host: SurveyedHost) -> set[tuple[int, ...]]:
    """Fabric Manager's partitions, except those with a hidden GPU, as sets of GPU indices."""
    survey, gpus, matrix = host.survey, host.gpus, host.matrix
    found: dict[int, tuple[surveys.Place, tuple[int, ...]]] = {}
    physical_ids: dict[int, int] = {}
    for partition in survey.partitions:
        indices = [_index(host, partition, member) for member in partition.members]
        for index, member in zip(indices, partition.members):
            if index is not None and (
                physical_ids.setdefault(index, member.physical_id) != member.physical_id
            ):
                raise partition.place.error(f"GPU{index} has two physical ids. {join.ONE_HOST}")
        if None in indices:
            continue
        group = tuple(sorted(index for index in indices if index is not None))
        place, known = found.setdefault(partition.id, (partition.place, group))
        if known != group:
            raise partition.place.error(
                f"partition {partition.id} has other GPUs at {place}. {join.ONE_HOST}"
            )
        for one, other in itertools.combinations(group, 2):
            if matrix and not matrix.linked(one, other):
                raise matrix.rows[one].error(
                    f"row GPU{one}, column GPU{other} shows no NVLink, but partition "
                    f"{partition.id} at {partition.place} holds both. {join.ONE_HOST} If the "
                    "links are down only because no partition is active, leave the matrix out."
                )

    # The file keeps the id by which Fabric Manager knows a GPU, for the libvirt hook.
    for index, physical_id in physical_ids.items():
        if gpus[index].module_id not in (None, physical_id):
            survey.warn(
                f"GPU {index} has module id {gpus[index].module_id}, but Fabric Manager calls "
                f"its address {physical_id}. Fabric Manager's id is used."
            )
        gpus[index].module_id = physical_id
    return {group for _, group in found.values() if len(group) > 1}


def _index(
    host: SurveyedHost, partition: surveys.Partition, member: surveys.PartitionGpu
) -> int | None:
    gpus = host.gpus
    if member.address:
        key, wanted, command = "address", str(member.address), join.QUERY
    else:
        key, wanted, command = "module_id", str(member.physical_id), "nvidia-smi -q"
    words = key.replace("_", " ")
    matches = [index for index, gpu in gpus.items() if str(getattr(gpu, key)) == wanted]
    if not matches and any(getattr(gpu, key) is None for gpu in gpus.values()):
        raise partition.place.error(
            f"Fabric Manager names GPUs by {words}, and no input gives each GPU its own. "
            f"Add the output of `{command}`."
        )
    if not matches:
        if host.has_hidden_gpus:
            return None
        raise partition.place.error(
            f"partition {partition.id} has a GPU with {words} {wanted}, and the other inputs "
            f"have none. {join.ONE_HOST}"
        )
    owners = [index for index, gpu in gpus.items() if gpu.uuid and gpu.uuid == member.uuid]
    if owners and owners != matches:
        raise partition.place.error(
            f"the GPU with {words} {wanted} is GPU{matches[0]}, but has the UUID of "
            f"GPU{owners[0]}. {join.ONE_HOST}"
        )
    return matches[0]
