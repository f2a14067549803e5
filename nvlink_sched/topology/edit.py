"""Add, replace and remove hosts in the text of a topology file. All else stays as it is written."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import re
from typing import Callable, Collection, Iterable, Iterator

import yaml

from nvlink_sched import exceptions
from nvlink_sched.files import yamledit, yamlfile
from nvlink_sched.files.lists import listed
from nvlink_sched.model import topology as model
from nvlink_sched.topology import file, kind_entry
from nvlink_sched.topology.assembly import host_kinds


class Editor:
    def __init__(self, text: str, source: str, tell: Callable[[str], None]) -> None:
        self._source, self._tell = source, tell
        document = yamlfile.parse(text, source)
        self.topology = file.of_documents([document])
        """The topology before any edit."""
        self._clique_of = {h: c for each in self.topology.kinds for h, c in each.cliques.items()}
        if text.lstrip().startswith("{") and "#" not in text:
            text = file.dump(self.topology)  # JSON, which a program wrote.
            document = yamlfile.parse(text, source)
        self._kinds = _entries(document)
        self._version = document.mapping()["version"].integer()
        self._document = yamledit.Document(yamlfile.unpasted(text))

    def add(
        self,
        found: Iterable[model.HostKind],
        clique: str | None = None,
        kind_name: str | None = None,
        keep_models: bool = True,
    ) -> None:
        """Add hosts. Hosts that the file has already are replaced.

        :param kind_name: put the hosts in this kind, which may offer less than the hosts have.
        :param keep_models: give each product the model name that the file has for it.
        """
        if not self.topology.hosts:
            raise exceptions.Error(f"{self._source} stands for any host. List its hosts first.")
        for kind in found:
            if not kind.hosts:
                raise exceptions.Error("Name the host with --host.")
            kind = self._as_the_file_names_it(kind) if keep_models else kind
            kind = self._with_its_slices(kind)
            cliques = {host: clique or self._clique(host, kind) for host in kind.hosts}
            kind = dataclasses.replace(kind, cliques={h: c for h, c in cliques.items() if c})
            with self._editing():
                self._put(kind, self._named(kind_name, kind) if kind_name else None)

    def reslice(self, kind: model.HostKind, hosts: Collection[str]) -> None:
        """Give ``hosts`` the GPUs of ``kind``. They leave the kind if it has other hosts."""
        staying = set(kind.hosts) - set(hosts)
        own = tuple(host for host in kind.hosts if host not in staying)
        cliques = {host: name for host, name in kind.cliques.items() if host in own}
        has_twin = any(e.hardware == kind.hardware and e.name != kind.name for e in self._kinds)
        with self._editing():
            if staying or has_twin:
                stem = re.sub("-sliced(-[0-9]+)?$", "", kind.name)
                name = f"{stem}-sliced" if kind.sliced else stem
                self._put(dataclasses.replace(kind, name=name, hosts=own, cliques=cliques), None)
            else:
                self._rewrite_slices(kind)

    def _rewrite_slices(self, new: model.HostKind) -> None:
        for at, old in enumerate(self._kinds):
            if old.name == new.name and old.hardware != new.hardware:
                self._document.remove(("kinds", at), ["slices"])
                self._document.add_lines(("kinds", at), file.slice_lines(new))
                self._kinds[at] = dataclasses.replace(old, gpus=new.gpus)
        self._raise_version(new)

    def _raise_version(self, kind: model.HostKind) -> None:
        """Raise the file's version to what a kind needs."""
        if kind_entry.version(kind) > self._version:
            self._version = kind_entry.version(kind)
            self._document.set(["version"], str(self._version))

    def _with_its_slices(self, kind: model.HostKind) -> model.HostKind:
        """A survey does not show all of a host's slices, so keep the slices that the file has."""
        had = [self.topology.kind_of(host) for host in kind.hosts]
        if kind.sliced or not had[0] or any(each is not had[0] for each in had):
            return kind
        slicings = {(gpu.address, gpu.product_id): slicing for gpu, slicing in had[0].sliced}
        gpus = (
            dataclasses.replace(gpu, slicing=slicings.get((gpu.address, gpu.product_id)))
            for gpu in kind.gpus
        )
        if slicings:
            self._tell(f"{listed(kind.hosts)} keeps its slices. `topology slice` changes them.")
        return dataclasses.replace(kind, gpus=tuple(gpus))

    def remove(self, hosts: Collection[str]) -> None:
        if unknown := sorted(set(hosts) - set(self.topology.hosts)):
            raise exceptions.Error(f"{self._source} has no host {listed(unknown)}.")
        if set(hosts) == set(self.topology.hosts):
            raise exceptions.Error(f"No host would be left. Delete {self._source} instead.")
        with self._editing():
            self._take_out(hosts)

    @contextlib.contextmanager
    def _editing(self) -> Iterator[None]:
        try:
            yield
        except yaml.YAMLError as error:
            raise self._cannot_edit() from error

    def _cannot_edit(self) -> exceptions.Error:
        return exceptions.Error(
            f"{self._source} is laid out in a way that cannot be edited safely. Edit it by hand, "
            "or merge it into a new file with `topology import`."
        )

    def _as_the_file_names_it(self, kind: model.HostKind) -> model.HostKind:
        known: dict[tuple[str, str], set[tuple[str, str | None]]] = {}
        for gpu in (gpu for each in self._kinds for gpu in each.gpus):
            known.setdefault((gpu.vendor_id, gpu.product_id), set()).add(
                (gpu.model, gpu.resource_class)
            )

        def renamed(gpu: model.GpuSpec) -> model.GpuSpec:
            names = known.get((gpu.vendor_id, gpu.product_id), set())
            if len(names) != 1:
                return gpu
            ((name, resource_class),) = names
            return dataclasses.replace(gpu, model=name, resource_class=resource_class)

        return dataclasses.replace(kind, gpus=tuple(map(renamed, kind.gpus)))

    def _clique(self, host: str, kind: model.HostKind) -> str | None:
        """Prefer the file's name for a clique to a reported id that the file does not use."""
        seen, had = kind.cliques.get(host), self._clique_of.get(host)
        if seen and self._clique_of and seen not in self._clique_of.values():
            outcome = f"It stays in {had}" if had else "No other host is in that"
            self._tell(f"{host} reports the clique {seen}. {outcome}: --clique chooses another.")
            return had or seen
        return seen or had

    def _named(self, name: str, found: model.HostKind) -> model.HostKind:
        kind = next((each for each in self._kinds if each.name == name), None)
        if kind is None:
            raise exceptions.Error(f"{self._source} has no kind {name}.")
        if lacking := next(host_kinds.shortfalls(found, kind), None):
            raise exceptions.Error(f"{listed(found.hosts)} cannot be of kind {name}: {lacking}.")
        return kind

    def _put(self, new: model.HostKind, chosen: model.HostKind | None) -> None:
        alike = (each for each in self._kinds if each.hardware == new.hardware)
        target = chosen or max(alike, key=lambda k: len({*k.hosts} & {*new.hosts}), default=None)
        if target is None:
            self._append(new)
            return
        staying = [
            host
            for host in new.hosts
            if host in target.hosts and target.cliques.get(host) == new.cliques.get(host)
        ]
        if moving := [host for host in new.hosts if host not in staying]:
            self._take_out(moving, spare=target.name)
            at = next(n for n, each in enumerate(self._kinds) if each.name == target.name)
            self._document.extend(("kinds", at, "hosts"), list(map(file.flow, moving)))
            joining = {host: new.cliques[host] for host in moving if host in new.cliques}
            for clique, members in file.by_clique(moving, joining).items():
                self._document.extend(
                    ("kinds", at, "cliques", clique), list(map(file.flow, members))
                )
            old = self._kinds[at]
            hosts, cliques = (*old.hosts, *moving), {**old.cliques, **joining}
            self._kinds[at] = dataclasses.replace(old, hosts=hosts, cliques=cliques)

    def _append(self, new: model.HostKind) -> None:
        models = {gpu.model for gpu in new.gpus}
        near = [each for each in self._kinds if models & {gpu.model for gpu in each.gpus}]
        if usual := max(near, key=lambda each: len(each.hosts), default=None):
            self._tell(f"{listed(new.hosts)}: {host_kinds.difference(new, usual)}")
            if not (new.sliced or usual.sliced or any(host_kinds.shortfalls(new, usual))):
                self._tell(f"To offer only what {usual.name} does, use `add --kind {usual.name}`.")
        taken = {
            each.name for each in self._kinds if not each.hosts or {*each.hosts} - {*new.hosts}
        }
        new = host_kinds.named_apart(new, taken)
        # Add before removing: a YAML list that has lost its last entry is no longer a list.
        self._document.add_lines(["kinds"], file.entry(new))
        self._take_out(new.hosts)
        self._kinds.append(new)
        self._raise_version(new)

    def _take_out(self, hosts: Collection[str], spare: str | None = None) -> None:
        """Remove hosts. A kind is removed with its last host, unless ``spare`` names that kind."""
        gone = set(hosts)
        for at, kind in reversed(list(enumerate(self._kinds))):
            left = tuple(host for host in kind.hosts if host not in gone)
            if left == kind.hosts:
                continue
            if not left and kind.name != spare:
                self._document.remove(["kinds"], [at])
                del self._kinds[at]
                continue
            self._document.remove(("kinds", at, "hosts"), gone)
            for clique, members in file.by_clique(kind.hosts, kind.cliques).items():
                if gone.issuperset(members):
                    self._document.remove(("kinds", at, "cliques"), [clique])
                elif gone.intersection(members):
                    self._document.remove(("kinds", at, "cliques", clique), gone)
            cliques = {host: name for host, name in kind.cliques.items() if host not in gone}
            self._kinds[at] = dataclasses.replace(kind, hosts=left, cliques=cliques)

    def result(self) -> tuple[str, model.Topology]:
        """The new text and its topology, after checking that the text reads back as intended."""
        meant = model.Topology(tuple(self._kinds))
        file.dump_checked(meant)
        try:
            document = yamlfile.parse(self._document.text, self._source)
            file.of_documents([document])
            written = _entries(document)
        except exceptions.InputError as error:
            raise self._cannot_edit() from error
        if list(map(_facts, written)) != list(map(_facts, self._kinds)):
            raise self._cannot_edit()
        return self._document.text, meant


def _entries(document: yamlfile.Node) -> list[model.HostKind]:
    """One kind for each entry of the file, even where two entries have the same name."""
    return list(map(kind_entry.read, document.mapping()["kinds"].items()))


def _facts(kind: model.HostKind) -> object:
    return kind.name, kind.hosts, kind.cliques, kind.hardware


def diff(before: str, after: str, source: str) -> str:
    return "".join(
        difflib.unified_diff(before.splitlines(True), after.splitlines(True), source, source)
    )
