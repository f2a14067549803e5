"""What is known of a GPU model: its vendor, architecture and memory."""

from __future__ import annotations

import math
from typing import AbstractSet, Collection, Iterable, NamedTuple, Sequence

from nvlink_sched.model import traits


class Facts(NamedTuple):
    model: str
    vendor: str | None = None
    architecture: str | None = None
    memory_mib: int | None = None


class Filter(NamedTuple):
    """Selects GPU models. An empty field accepts anything, and an unknown fact meets no wish."""

    models: Sequence[str] = ()
    vendors: Sequence[str] = ()
    architectures: Sequence[str] = ()
    min_memory_mib: int | None = None

    def among(self, known: Collection[str]) -> Filter:
        """The filter with each family's name replaced by its known models, in the same order."""
        found = (models_named(typed, known) or [typed] for typed in self.models)
        return self._replace(models=tuple(model for family in found for model in family))

    def accepts(self, facts: Facts) -> bool:
        named = (
            (self.models, facts.model),
            (self.vendors, facts.vendor),
            (self.architectures, facts.architecture),
        )
        enough_memory = nominal_gib(facts.memory_mib or 0) * 1024 >= (self.min_memory_mib or 0)
        return enough_memory and all(
            not wanted or fact in {*map(normal_name, wanted)} for wanted, fact in named
        )


def normal_name(typed: str) -> str:
    """A model, vendor or architecture as traits and flavors give it."""
    return typed.lower().replace("_", "-")


def models_named(typed: str, known: Collection[str]) -> list[str]:
    """The model of that name, or else its family: ``a100`` for ``a100-pcie-80gb``."""
    name = normal_name(typed)
    return [name] if name in known else sorted(m for m in known if m.startswith(f"{name}-"))


def unknown_models(typed: Iterable[str], known: Collection[str]) -> list[str]:
    """A sentence for each name that means no model."""
    there_are = ", ".join(sorted(known)) or "none"
    missing = (name for name in typed if not models_named(name, known))
    return [f"No GPU model is called {name}. The models are: {there_are}." for name in missing]


def of_traits(model: str, traits_by_gpu: Collection[AbstractSet[str]]) -> Facts:
    """The facts that some GPUs have in common. The memory is that of the smallest GPU."""

    def agreed(prefix: str) -> str | None:
        values = {next(iter(traits.facts(prefix, each)), None) for each in traits_by_gpu}
        return values.pop() if len(values) == 1 else None

    sizes = [traits.numbered(traits.MEMORY_MIB, each) or 0 for each in traits_by_gpu]
    memory_mib = min(sizes, default=0) or None
    return Facts(model, agreed(traits.VENDOR), agreed(traits.ARCHITECTURE), memory_mib)


def nominal_gib(memory_mib: int) -> int:
    """The memory on a GPU's data sheet, from the smaller figure that its driver reports."""
    # On GDDR cards ECC takes a sixteenth: a 24 GB A10 reports 23028 MiB.
    for sold_as in (16, 24, 48):
        if math.isclose(memory_mib, sold_as * 1024 * 15 / 16, rel_tol=0.002):
            return sold_as
    return math.ceil(memory_mib / 1024)
