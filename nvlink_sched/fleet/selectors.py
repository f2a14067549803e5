"""Choose flavors by what their GPUs are, from the properties that any member can read."""

from __future__ import annotations

import dataclasses
from typing import Iterable, Sequence

from nvlink_sched.fleet.snapshot import Flavor
from nvlink_sched.model import facts, slices, specs, traits

NO_MATCH = "No flavor that you may use meets that need. 'flavor list' shows what there is."


@dataclasses.dataclass(frozen=True)
class GpuFlavor:
    flavor: Flavor
    model: str
    gpus: int
    memory_mib: int | None = None
    vendor: str | None = None
    architecture: str | None = None
    same_clique: bool = False
    dedicated: bool = False
    """The flavor's servers land only on hosts that are set aside for a project."""

    @property
    def is_slice(self) -> bool:
        return specs.SLICES in self.flavor.extra_specs

    @property
    def memory_gib(self) -> int | None:
        """Of each GPU or slice, as it is sold."""
        return facts.nominal_gib(self.memory_mib) if self.memory_mib else None

    @property
    def resource_class(self) -> str:
        stated = self.flavor.extra_specs.get(specs.RESOURCE_CLASS)
        return stated or traits.resource_class(self.model)

    @classmethod
    def of(cls, flavor: Flavor) -> GpuFlavor | None:
        """None for a flavor that does not say what its GPUs are, or does not ask for them."""
        extra = flavor.extra_specs
        gpus, memory = extra.get(specs.GPUS, ""), extra.get(specs.MEMORY_MIB, "")
        if specs.MODEL not in extra or not gpus.isdecimal():
            return None
        # The properties only describe. Whoever edited the alias since has the last word.
        asked = flavor.aliases
        if asked.get(extra[specs.MODEL], next(iter(asked.values()), 0)) != int(gpus):
            return None
        return cls(
            flavor,
            model=extra[specs.MODEL],
            gpus=int(gpus),
            memory_mib=int(memory) if memory.isdecimal() else None,
            vendor=extra.get(specs.VENDOR),
            architecture=extra.get(specs.ARCHITECTURE),
            same_clique=specs.wants_one_clique(extra),
            dedicated=any(key.startswith(f"trait:{traits.PROJECT}") for key in extra),
        )

    @classmethod
    def named(cls, flavor: Flavor) -> GpuFlavor | None:
        """A flavor that a person names need not describe its GPUs. Its first alias stands in."""
        for alias, count in flavor.aliases.items():
            one_clique = specs.wants_one_clique(flavor.extra_specs)
            return cls.of(flavor) or cls(flavor, alias, count, same_clique=one_clique)
        return None


def gpu_flavors(flavors: Iterable[Flavor]) -> list[GpuFlavor]:
    found = filter(None, map(GpuFlavor.of, flavors))
    return sorted(found, key=lambda each: (each.model, each.gpus, each.flavor.name))


@dataclasses.dataclass(frozen=True)
class Selector:
    """What a person needs. An empty field accepts anything; an unknown fact meets no need."""

    gpus: int | None = None
    models: tuple[str, ...] = ()
    """Best first."""
    min_memory_mib: int | None = None
    vendors: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    same_clique: bool = False
    flavor: str | None = None
    """A flavor's name or id."""
    allow_slice: bool = False
    """Without this, only a slice's own model or flavor selects it."""

    def select(self, flavors: Iterable[Flavor]) -> list[GpuFlavor]:
        """Of each model, the flavors with the fewest GPUs that are enough, best first."""
        if self.flavor is not None:
            named = (each for each in flavors if self.flavor in (each.id, each.name))
            return self._accepted(list(filter(None, map(GpuFlavor.named, named))))
        found = self._accepted(gpu_flavors(flavors))
        if self.gpus is not None:
            fewest = {each.model: each.gpus for each in reversed(found)}
            found = [each for each in found if each.gpus == fewest[each.model]]
        return sorted(found, key=self.rank)

    def rank(self, each: GpuFlavor) -> tuple[int, int, bool, int]:
        """The models in their order; then the least waste, and a project's own hosts first."""
        names = list(map(facts.normal_name, self.models))
        families = (at for at, name in enumerate(names) if facts.models_named(name, [each.model]))
        place = names.index(each.model) if each.model in names else next(families, 0)
        return place, each.gpus, not each.dedicated, each.memory_mib or 0

    def unknown_models(self, flavors: Iterable[Flavor]) -> list[str]:
        """A sentence for each of the selector's models that no flavor has."""
        return facts.unknown_models(self.models, {each.model for each in gpu_flavors(flavors)})

    def _accepted(self, flavors: Sequence[GpuFlavor]) -> list[GpuFlavor]:
        wanted = facts.Filter(self.models, self.vendors, self.architectures, self.min_memory_mib)
        named = set(map(facts.normal_name, self.models))

        def model(each: GpuFlavor) -> str:
            """Naming a GPU's model covers its slices."""
            is_part = each.is_slice and each.model not in named
            return slices.gpu_model(each.model) if is_part else each.model

        wanted = wanted.among(set(map(model, flavors)))
        return [
            each
            for each in flavors
            if each.gpus >= (self.gpus or 0)
            and (not each.is_slice or self.allow_slice or each.model in named or self.flavor)
            and (each.same_clique == self.same_clique or (each.same_clique and bool(self.flavor)))
            and wanted.accepts(
                facts.Facts(model(each), each.vendor, each.architecture, each.memory_mib)
            )
        ]
