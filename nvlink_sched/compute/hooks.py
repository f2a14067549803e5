"""Wraps functions of Nova, after checking that they still take the arguments that we read."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, Iterable, Iterator, NamedTuple

Call = Callable[..., Any]
"""Calls Nova's function with the arguments that it was given, except those named."""


class Hook(NamedTuple):
    """Runs in place of a function of one of Nova's classes or modules.

    ``function`` gets a ``Call``, and then those arguments of Nova's function that it names.
    """

    owner: Any
    name: str
    function: Callable[..., Any]

    @property
    def arguments(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)[1:]


def differences(hooks: Iterable[Hook]) -> Iterator[str]:
    """Each function of Nova that is missing, or lacks an argument that its hook reads."""
    for hook in hooks:
        original = getattr(hook.owner, hook.name, None)
        name = f"{hook.owner.__name__}.{hook.name}"
        if not original:
            yield f"{name} is missing"
        elif not set(hook.arguments) <= set(inspect.signature(original).parameters):
            yield f"{name} does not take {', '.join(hook.arguments)}"


def install(hooks: Iterable[Hook]) -> None:
    """Wrap each function once, however often this is called."""
    for hook in hooks:
        original = getattr(hook.owner, hook.name)
        if not getattr(original, "nvlink_sched", False):
            setattr(hook.owner, hook.name, _around(original, hook))


def _around(original: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    signature, read = inspect.signature(original), hook.arguments

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)

        def call(**changed: Any) -> Any:
            this_call = signature.bind(*args, **kwargs)
            this_call.arguments.update(changed)
            return original(*this_call.args, **this_call.kwargs)

        return hook.function(call, *(bound.arguments.get(name) for name in read))

    wrapper.nvlink_sched = True  # type: ignore[attr-defined]
    return wrapper
