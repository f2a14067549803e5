"""Which servers ``verify`` boots.

The scheduler picks a server's group, and no API asks for a particular one. So, to try every group
of a host, the run fills the host with servers of one size, and then of the next. That reaches all
groups of a size if they do not overlap. For a group that is left, it fills the host with one-GPU
servers and deletes those on the group, which leaves the scheduler no other choice. The run makes
nothing but servers, so it can leave no cordon or allocation behind.
"""

from __future__ import annotations

from typing import Callable, Iterator, Mapping, Sequence

from nvlink_sched import exceptions
from nvlink_sched.fleet.demand import Demands
from nvlink_sched.fleet.snapshot import Flavor, Host
from nvlink_sched.model import specs, traits
from nvlink_sched.operations import jobs
from nvlink_sched.operations.verify import results
from nvlink_sched.operations.verify.results import FAILED, UNTESTED, Result
from nvlink_sched.operations.verify.servers import Booted, VerifyServers

REFUSED = "It was refused:"


class Verifier:
    def __init__(
        self,
        servers: VerifyServers,
        tell: Callable[[str], None],
        keep_console: Callable[[Result, str], None],
    ) -> None:
        self.servers = servers
        self.tell = tell
        self._keep_console = keep_console

    def each_flavor(self, flavors: Sequence[Flavor]) -> list[Result]:
        """Boot one server after another, so that a single free host is enough."""
        found = []
        with self.servers.cleaning_up(self.tell):
            for flavor in flavors:
                self.tell(f"Booting {flavor.name}.")
                try:
                    server = self.servers.boot(flavor)
                except (exceptions.DoesNotFit, jobs.ServerFailed) as error:
                    found.append(_not_started(flavor, error))
                    continue
                found.append(self.judge(server))
                self.servers.delete([server])
        return found

    def each_group(self, host: Host, flavors: Sequence[Flavor]) -> list[Result]:
        if host.state != "up":
            raise exceptions.Error(f"{host.name} is {host.state}, so Nova starts no server there.")
        demands = Demands(self.servers.snapshot)
        found: list[Result] = []
        with self.servers.cleaning_up(self.tell):
            for name in host.inventory.managed_groups:
                if name in host.slices_per_gpu:
                    continue
                # Of several flavors of one size, the most suitable sorts last and wins.
                by_size = {
                    demands.of(flavor).gpus[name]: flavor
                    for flavor in sorted(flavors, key=lambda each: _suitability(each, host))
                    if list(demands.of(flavor).gpus) == [name]
                }
                found += _Groups(self, host, name, by_size).results()
        return found

    def judge(self, server: Booted) -> Result:
        console = self.servers.console(server)
        result = results.judge(server.expected, console)
        self._keep_console(result, console)
        self.tell(f"{result.flavor} on {result.host}: {result.result}. {result.problem}".strip())
        return result


def _suitability(flavor: Flavor, host: Host) -> tuple[bool, ...]:
    """A sort key. A dedicated host takes only its project's flavors, which no other host takes."""
    extra = flavor.extra_specs
    asked = {key[len("trait:") :] for key in extra if key.startswith(f"trait:{traits.PROJECT}")}
    marks = {trait for trait in host.traits if trait.startswith(traits.PROJECT)}
    mirrored = specs.wants_mirrored_layout(extra)
    return asked == marks, specs.OWNER in extra, mirrored, not specs.wants_one_clique(extra)


def _not_started(flavor: Flavor, error: exceptions.Error) -> Result:
    if isinstance(error, exceptions.DoesNotFit):
        return Result(UNTESTED, flavor.name, problem=f"{REFUSED} {error}")
    return Result(FAILED, flavor.name, failed=("start",), problem=str(error))


class _Groups:
    """The groups of one host's GPUs of one model."""

    def __init__(self, run: Verifier, host: Host, name: str, by_size: Mapping[int, Flavor]) -> None:
        self._run = run
        self._host = host
        self._model_groups = host.inventory.managed_groups[name]
        self._by_size = by_size
        self._running: list[Booted] = []
        self._found: dict[frozenset[str], Result] = {}

    def results(self) -> Iterator[Result]:
        groups = self._groups()
        free = self._host.inventory.free_gpu_ids
        testable = [group for group in groups if group <= free and len(group) in self._by_size]
        for size in dict.fromkeys(map(len, testable)):
            self._try_size([group for group in testable if len(group) == size])
        for group in groups:
            yield self._found.get(group) or self._untested(group, free)

    def _groups(self) -> list[frozenset[str]]:
        """Each set, each whole mesh, and each GPU that is offered alone; the largest first."""
        groups = self._model_groups
        singles = [frozenset([gpu.id]) for gpu in groups.gpus if groups.is_group([gpu.id])]
        order = [gpu.id for gpu in self._host.gpus]
        return sorted(
            {*(group.gpus for group in groups.all), *singles},
            key=lambda group: (-len(group), sorted(map(order.index, group))),
        )

    def _try_size(self, groups: Sequence[frozenset[str]]) -> None:
        flavor = self._by_size[len(groups[0])]
        self._run.tell(f"Filling {self._host.name} with {flavor.name}.")
        try:
            self._fill(len(groups[0]))
        except (exceptions.DoesNotFit, jobs.ServerFailed) as error:
            # The scheduler would choose the same group again, so the others are out of reach.
            reached = {server.gpus for server in self._running}
            for group in set(groups) - reached:
                self._found[group] = self._placed(_not_started(flavor, error), group)
        for server in self._running:
            if server.gpus in groups:
                self._found[server.gpus] = self._run.judge(server)
        self._delete(self._running)

        for group in groups:
            if group not in self._found and 1 in self._by_size and len(group) > 1:
                try:
                    self._steer(group)
                except (exceptions.DoesNotFit, jobs.ServerFailed) as error:
                    self._found[group] = self._placed(_not_started(flavor, error), group)
        self._delete(self._running)

    def _steer(self, group: frozenset[str]) -> None:
        self._run.tell(f"Filling {self._host.name} but for one group of {len(group)}.")
        self._fill(1)
        self._delete([server for server in self._running if server.gpus <= group])
        server = self._boot(len(group))
        if server.gpus == group:
            self._found[group] = self._run.judge(server)
        self._delete([server])

    def _fill(self, size: int) -> None:
        while size in self._free_sizes():
            self._boot(size)

    def _free_sizes(self) -> frozenset[int]:
        taken = {gpu for server in self._running for gpu in server.gpus}
        return self._model_groups.sizes(self._host.inventory.free_gpu_ids - taken)

    def _boot(self, size: int) -> Booted:
        self._running.append(self._run.servers.boot(self._by_size[size], self._host.name))
        return self._running[-1]

    def _delete(self, servers: Sequence[Booted]) -> None:
        self._run.servers.delete(servers)
        self._running = [server for server in self._running if server not in servers]

    def _untested(self, group: frozenset[str], free: frozenset[str]) -> Result:
        if len(group) not in self._by_size:
            problem = f"No flavor has this size. See 'flavor publish --gpus {len(group)}'."
            return self._placed(Result(UNTESTED, "", problem=problem), group)
        problem = "The scheduler chose other groups. Reaching this one takes a one-GPU flavor."
        if not group <= free:
            problem = "One of its GPUs is in use or out of service."
        elif 1 in self._by_size:
            problem = "Other servers came or went on the host meanwhile. Run it again."
        flavor = self._by_size[len(group)]
        return self._placed(Result(UNTESTED, flavor.name, problem=problem), group)

    def _placed(self, result: Result, group: frozenset[str]) -> Result:
        gpus = tuple(gpu.address for gpu in self._host.gpus if gpu.id in group)
        return result._replace(host=self._host.name, gpus=gpus)
