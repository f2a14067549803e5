"""Nova without Neutron: there are no networks, and a server gets no port."""

from __future__ import annotations

from typing import Any, Callable

from neutronclient.common import exceptions
from nova.network import model, neutron


class _EmptyNeutron:
    def __getattr__(self, method: str) -> Callable[..., Any]:
        verb, _, things = method.partition("_")

        def call(*_: object, **__: object) -> Any:
            if verb == "list":
                return {things: []}
            if things == "quota":
                return {"quota": {}}
            not_found = {"port": exceptions.PortNotFoundClient}.get(things, exceptions.NotFound)
            raise not_found(message="The sandbox has no network service.", status_code=404)

        return call


def install() -> None:
    neutron.get_client = lambda *_, **__: _EmptyNeutron()
    # Clients ask for "auto" when no network is named.
    neutron.API._can_auto_allocate_network = lambda *_: True
    neutron.API.allocate_for_instance = lambda *_, **__: model.NetworkInfo()
