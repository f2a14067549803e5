"""Where a request would land, or why it cannot, host by host."""

from __future__ import annotations

import heapq
from typing import Callable, NamedTuple, Sequence

from nvlink_sched.fleet import freeing, server_summary
from nvlink_sched.fleet.fleet import Fleet
from nvlink_sched.fleet.moves import MoveRules
from nvlink_sched.fleet.snapshot import Flavor, Server
from nvlink_sched.model import fit, jobs, verdict
from nvlink_sched.model.demand import Demand
from nvlink_sched.model.inventory import HostInventory, Occupant

VERDICTS = ("current", "chosen", "fits", "full", "excluded")
"""A ``full`` host would fit if servers left it. An ``excluded`` one would not."""


class Row(NamedTuple):
    host: str
    zone: str
    clique: str | None
    verdict: str
    gpus: list[str]
    """What the request has or would get here."""
    reason: str
    to_free: list[str]
    """The fewest servers that would have to leave."""
    whose: Sequence[str] = ()
    """The project, state and age of each server to free, or of the server that is explained."""


class Explanation(NamedTuple):
    fits: bool
    summary: list[str]
    rows: list[Row]


class _Request(NamedTuple):
    demand: Demand
    servers: int = 1
    bar: Callable[[HostInventory], str | None] = lambda _: None
    """What keeps this request off a host, besides its flavor."""
    is_move: bool = False
    max_per_host: int | None = None


def flavor(
    fleet: Fleet,
    wanted: Flavor,
    count: int = 1,
    zone: str | None = None,
    project_id: str | None = None,
    one_a_host: bool = False,
) -> Explanation:
    """Where ``count`` servers of a flavor would land, or what is in the way."""
    demand = fleet.demands.of(wanted)

    def bar(inventory: HostInventory) -> str | None:
        return None if zone in (None, inventory.zone) else f"is not in zone {zone}"

    found = _explain(fleet, _Request(demand, count, bar, max_per_host=1 if one_a_host else None))
    if not found.fits and not one_a_host:
        found.summary.extend(_told_to_tenant(fleet, demand, count, zone))
    refusal = None
    if project_id:
        allowed = fleet.allowance(project_id, demand)
        if not (wanted.public or project_id in wanted.projects):
            refusal = "Refused: the project has no access to this flavor."
        elif allowed is not None and allowed < count:
            refusal = f"Refused: the project's GPU limit allows {allowed} more of this flavor."
    if refusal:
        summary = [refusal, f"Apart from that: {found.summary[0]}", *found.summary[1:]]
        return Explanation(False, summary, found.rows)
    return found


def _told_to_tenant(fleet: Fleet, demand: Demand, count: int, zone: str | None) -> list[str]:
    """The refusal goes by the hosts that Placement would list for this request."""
    inventories = [
        inventory
        for inventory in fleet.inventories.values()
        if zone in (None, inventory.zone)
        and fleet.snapshot.host_by_id[inventory.id].enabled
        and not fit.set_aside(demand, inventory)
    ]
    refusal = verdict.judge(demand, inventories, count).refusal
    return [f"A tenant is told: {refusal.message}"] if refusal else []


def server(fleet: Fleet, wanted: Server) -> Explanation:
    """Where a cold migration would take a server, or a launch if it has no host."""
    fleet.check_ours(wanted.flavor)
    rules = MoveRules(fleet)
    demand = fleet.demand(wanted)
    source = rules.source(wanted)
    request = _Request(
        demand, bar=lambda inventory: rules.bar(wanted, inventory), is_move=source is not None
    )
    found = _explain(fleet, request, skip=source)
    if source is None:
        head = f"{wanted.name} is {wanted.status}, on no GPU host. If it were scheduled now:"
        return found._replace(summary=[head, *found.summary])

    held = [gpu for each in source.occupants if each.id == wanted.id for gpu in each.gpus]
    models = [groups for groups in map(source.groups, demand.gpus) if groups.among(held)]
    whole = bool(models) and all(groups.is_group(groups.among(held)) for groups in models)
    state = "one NVLink group" if whole else "GPUs that are not one NVLink group"
    row = _row(source, demand, "current", f"holds {state}", gpus=held)
    row = row._replace(whose=[str(server_summary.of(fleet.snapshot, wanted))])
    but = f" It {why}." if (why := rules.immovable(wanted)) else ""
    head = f"{wanted.name} is on {source.name}, on {state}.{but} If it were cold-migrated:"
    return Explanation(whole, [head, *found.summary], [row, *found.rows])


def _row(
    inventory: HostInventory, demand: Demand, outlook: str, reason: str, gpus: Sequence[str] = ()
) -> Row:
    return Row(
        host=inventory.name,
        zone=inventory.zone,
        clique=fit.clique(demand, inventory),
        verdict=outlook,
        gpus=inventory.addresses_of(gpus),
        reason=reason,
        to_free=[],
    )


def _with_leaving(fleet: Fleet, row: Row, leaving: Sequence[Occupant]) -> Row:
    snapshot = fleet.snapshot
    servers = [snapshot.server_of(each.id) for each in leaving]
    return row._replace(
        to_free=[(found and found.name) or each.id for each, found in zip(leaving, servers)],
        whose=[str(server_summary.of(snapshot, each)) if each else "no server" for each in servers],
    )


def _explain(fleet: Fleet, request: _Request, skip: HostInventory | None = None) -> Explanation:
    demand = request.demand
    rows: list[tuple[tuple[object, ...], Row]] = []
    fitting = []
    for inventory in fleet.inventories.values():
        if inventory is skip or not fit.has_model(demand, inventory):
            continue
        barrier = fit.barrier(demand, inventory)
        if reason := barrier.text if barrier else request.bar(inventory):
            rows.append(((), _row(inventory, demand, "excluded", reason)))
        elif shortage := fit.shortage(demand, inventory):
            leaving = freeing.least(inventory, demand)
            outlook = "excluded" if leaving is None else "full"
            held = sum(
                len(each.among(inventory.holds)) for each in inventory.managed_groups.values()
            )
            reason = f"{shortage.text} ({held} held or fenced)" if held else shortage.text
            row = _with_leaving(fleet, _row(inventory, demand, outlook, reason), leaving or ())
            rows.append((freeing.cost(leaving or ()), row))
        elif request.is_move and not fit.admits_move(demand, inventory):
            reason = "runs plain nova-compute, which could take other GPUs than those allocated"
            rows.append(((), _row(inventory, demand, "excluded", reason)))
        else:
            fitting.append(inventory)

    holds = {
        inventory: min(fit.count(demand, inventory), request.max_per_host or 2**31)
        for inventory in fitting
    }
    totals: dict[str | None, int] = {}
    for inventory, servers in holds.items():
        clique = fit.clique(demand, inventory) if demand.one_clique else None
        totals[clique] = totals.get(clique, 0) + servers
    offers = (
        jobs.HostCount(inventory.id, fit.clique(demand, inventory), n, bool(inventory.windows))
        for inventory, n in holds.items()
    )
    job = jobs.plan(
        offers, request.servers, jobs.CliqueRule() if demand.one_clique else None, False
    )
    within = {inventory: n for inventory, n in holds.items() if inventory.id in job.hosts}
    chosen = _fill(within, request) if within else {}

    for inventory in fitting:
        gpus = chosen.get(inventory) or list(fit.place(demand, inventory).occupants[-1].gpus)
        reason = f"has room for {holds[inventory]}"
        if request.servers > 1 and inventory in chosen:
            reason += f", and takes {len(gpus) // demand.size}"
        if demand.one_clique:
            reason += f"; its clique has room for {totals[fit.clique(demand, inventory)]}"
        outlook = "chosen" if inventory in chosen else "fits"
        rows.append(
            (fit.best_rank(demand, inventory), _row(inventory, demand, outlook, reason, gpus))
        )

    rows.sort(key=lambda item: (VERDICTS.index(item[1].verdict), item[0]))
    listed = [row for _, row in rows]
    summary = _summary(request, listed, job.fit)
    summary += [f"Not checked: {what}." for what in demand.unforeseen]
    return Explanation(bool(chosen), summary, listed)


def _fill(holds: dict[HostInventory, int], request: _Request) -> dict[HostInventory, list[str]]:
    """The GPUs that each host gives, as the servers land one after another."""
    demand = request.demand
    queue = [
        (fit.best_rank(demand, inventory), order, inventory, inventory)
        for order, inventory in enumerate(holds)
    ]
    heapq.heapify(queue)
    given: dict[HostInventory, list[str]] = {}
    for _ in range(request.servers):
        _, order, start, inventory = heapq.heappop(queue)
        inventory = fit.place(demand, inventory)
        given.setdefault(start, []).extend(inventory.occupants[-1].gpus)
        if len(given[start]) < holds[start] * demand.size:
            heapq.heappush(queue, (fit.best_rank(demand, inventory), order, start, inventory))
    return given


def _summary(request: _Request, rows: Sequence[Row], most: int) -> list[str]:
    chosen = [row for row in rows if row.verdict == "chosen"]
    if chosen:
        where = chosen[0].host if len(chosen) == 1 else f"{len(chosen)} hosts"
        clique = f", in clique {chosen[0].clique}" if request.demand.one_clique else ""
        return [f"Fits on {where}{clique}."]
    within = " in one clique" if request.demand.one_clique else ""
    lines = [
        f"Does not fit: there is room for {most} of {request.servers}{within}."
        if most
        else "Does not fit on any host."
    ]
    full = [row for row in rows if row.verdict == "full"]
    if full:
        goal = "another" if most else "it"
        names = ", ".join(full[0].to_free)
        lines.append(f"The least to free for {goal} on {full[0].host}: {names}.")
    return lines
