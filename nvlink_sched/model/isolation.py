"""The traits that open hosts which are set aside for a project, or for GPU flavors."""

from __future__ import annotations

from typing import Iterable, Mapping

from nvlink_sched.model import traits


def required_by(properties: Mapping[str, str]) -> set[str]:
    """From a flavor's extra specs, in any request group, or from an aggregate's metadata.

    An operator's own isolated aggregates are left to Nova.
    """
    found = set()
    for key, value in properties.items():
        scope, _, trait = key.partition(":")
        is_ours = trait == traits.INTERLOCK or trait.startswith(traits.PROJECT)
        if scope.startswith("trait") and is_ours and value == "required":
            found.add(trait)
    return found


def of_other_projects(
    image_traits: Iterable[str], project_id: str, extra_specs: Mapping[str, str]
) -> set[str]:
    """Those of an image's traits that ask for hosts to which a server has no right."""
    # Only an operator can give a project a flavor, so a flavor's trait is their permission.
    permitted = {traits.fact(traits.PROJECT, project_id), *required_by(extra_specs)}
    # Nova does not check the spelling of an image's traits, and MySQL ignores case.
    return {trait for trait in image_traits if traits.PROJECT in trait.upper()} - permitted
