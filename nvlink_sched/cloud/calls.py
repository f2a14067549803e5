"""Many GET calls to a cloud: parallel, paged, retried and counted."""

from __future__ import annotations

from concurrent import futures
from typing import IO, Any, Callable, Iterable, TypeVar
from urllib import parse

import requests
import tenacity
import tqdm
from keystoneauth1 import exceptions as keystone
from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.model import versions

T = TypeVar("T")
R = TypeVar("R")

# From 2.88 on, listing hypervisors asks every compute for its uptime.
VERSIONS = {
    "compute": "2.87",
    "placement": "1.36",
    "identity": None,
    "image": None,
    "network": None,
    "block_storage": None,
}
WORKERS = 8
"""Fewer than the ten connections that the SDK keeps for each endpoint."""


def proxy(connection: Connection, service: str) -> Any:
    """The SDK's client of a service.

    One Keystone often serves several regions, and is in the catalog of only one of them.
    """
    if service == "identity":
        auth: Any = connection.session.auth
        catalog = auth.get_access(connection.session).service_catalog
        interface = connection.config.get_interface(service)
        region = connection.config.get_region_name(service) or None
        if not catalog.get_urls(service_type=service, interface=interface, region_name=region):
            elsewhere = catalog.get_urls(service_type=service, interface=interface)
            if urls := elsewhere or catalog.get_urls(service_type=service):
                connection.config.config.setdefault("identity_endpoint_override", urls[0])
    return getattr(connection, service)


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, sdk.HttpException):
        return error.status_code in (429, 500, 502, 503, 504)
    return isinstance(error, keystone.ConnectFailure)


_with_retries = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_transient),
    stop=tenacity.stop_after_attempt(4),
    wait=tenacity.wait_random_exponential(0.5),
    reraise=True,
)


@_with_retries
def listed(listing: Callable[..., Iterable[T]], *args: object, **query: object) -> list[T]:
    """Return all results of one of the SDK's listing calls, retrying after a transient failure."""
    try:
        return list(listing(*args, **query))
    except requests.JSONDecodeError:
        raise exceptions.Error("An API did not answer with JSON. Check its endpoint.") from None


def from_keystone(listing: Callable[..., Iterable[Any]], **query: object) -> list[Any]:
    """Read a whole list from Keystone, which stops at 1,000 and gives no link to the rest.

    An older Keystone disregards the marker, and so gives the same page again.
    """
    found: dict[str, Any] = {}
    while True:
        page = listed(listing, paginated=False, limit=1000, **query)
        if all(each.id in found for each in page):
            return list(found.values())
        found.update((each.id, each) for each in page)
        query["marker"] = page[-1].id


class Calls:
    """Reads from one cloud. It draws a progress bar on ``progress``, if that is a terminal."""

    def __init__(self, connection: Connection, progress: IO[str] | None = None) -> None:
        self.connection = connection
        self._bar = tqdm.tqdm(
            desc="Reading the cloud",
            total=0,
            unit="call",
            file=progress,
            leave=False,
            disable=None if progress else True,
        )

    def close(self) -> None:
        self._bar.close()

    def newest_version(self, service: str) -> str:
        """The newest microversion of a service. Raises if that is older than we need."""
        endpoint = getattr(self.connection, service).get_endpoint_data()
        newest = ".".join(map(str, (endpoint and endpoint.max_microversion) or ()))
        if not newest:
            # The SDK hides why discovery failed. Asking again raises the cause.
            sdk.raise_from_response(getattr(self.connection, service).get("/"))
        needed = VERSIONS[service] or "0"
        if not versions.at_least(newest, needed):
            raise exceptions.Error(
                f"The {service} API offers microversion {newest or 'none'}, and this command "
                f"needs {needed}. Check the endpoint, or upgrade that service."
            )
        return newest

    @_with_retries
    def get(self, service: str, path: str, **query: object) -> Any:
        response = proxy(self.connection, service).get(
            path, params=query, microversion=VERSIONS[service]
        )
        sdk.raise_from_response(response)
        try:
            return response.json()
        except ValueError:
            raise exceptions.Error(
                f"The {service} API did not answer {path} with JSON. Check its endpoint."
            ) from None

    def find(self, service: str, path: str, **query: object) -> Any:
        """Like ``get``, but returns None for a resource that does not exist."""
        try:
            return self.get(service, path, **query)
        except sdk.NotFoundException:
            return None

    def pages(self, path: str, key: str, **query: object) -> list[Any]:
        """Read every page of one of Nova's lists."""
        found: list[Any] = []
        while True:
            page = self.get("compute", path, **query)
            found += page[key]
            listed = page.get(f"{key}_links") or page.get("links", ())
            links = [link for link in listed if link["rel"] == "next"]
            if not links:
                return found
            # Take only the marker: behind a proxy, the link may name an unreachable address.
            query["marker"] = parse.parse_qs(parse.urlsplit(links[0]["href"]).query)["marker"][0]

    def each(self, call: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Call in parallel, and return the results in order. A failure cancels pending calls."""
        with futures.ThreadPoolExecutor(WORKERS) as pool:
            jobs = [pool.submit(call, item) for item in items]
            self._bar.total = (self._bar.total or 0) + len(jobs)
            try:
                results = []
                for job in jobs:
                    results.append(job.result())
                    self._bar.update()
                return results
            finally:
                for job in jobs:
                    job.cancel()

    def together(self, *readers: Callable[[Calls], Any]) -> list[Any]:
        return self.each(lambda reader: reader(self), readers)
