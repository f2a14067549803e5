"""Call the cloud as the user who is logged in, and tell that user what failed."""

from __future__ import annotations

import contextlib
import logging
import re
from typing import Any, Callable, Iterator

from django.conf import settings
from django.utils.translation import gettext as _
from horizon import exceptions as horizon_exceptions
from keystoneauth1 import access, session
from keystoneauth1 import exceptions as keystone
from keystoneauth1.identity.access import AccessInfoPlugin
from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import connection
from nvlink_sched.dashboard import times
from nvlink_sched.queue import client, schema

LOG = logging.getLogger(__name__)

_PAGE_TIMEOUT_S = 30
"""How long a page waits for one call. A change waits longer, since its outcome matters."""


def cloud(request: Any) -> Connection:
    """A connection with the user's token, catalog and region. It lasts for one request."""
    if not hasattr(request, "nvlink_cloud"):
        verify = not settings.OPENSTACK_SSL_NO_VERIFY and (settings.OPENSTACK_SSL_CACERT or True)
        timeout_s = _PAGE_TIMEOUT_S if request.method == "GET" else connection.TIMEOUT_S
        request.nvlink_cloud = Connection(
            session=session.Session(_login(request.user), verify=verify, timeout=timeout_s),
            region_name=request.user.services_region,
            interface=settings.OPENSTACK_ENDPOINT_TYPE,
        )
    found: Connection = request.nvlink_cloud
    return found


def _login(user: Any) -> AccessInfoPlugin:
    """Horizon keeps all that Keystone said of the token, so Keystone need not be asked again."""
    token = {
        "expires_at": user.token.expires.isoformat(),
        "catalog": user.service_catalog,
        "roles": user.roles,
        "user": {"id": user.id, "name": user.username},
        "project": {"id": user.project_id, "name": user.project_name},
    }
    return AccessInfoPlugin(access.create(body={"token": token}, auth_token=user.token.id))


class _Queue(client.Client):
    """One request's client. Once the queue has not answered, the request waits for it no more."""

    _outage: client.Unavailable | None = None

    def call(self, *args: Any, **query: Any) -> Any:
        if self._outage:
            raise self._outage
        try:
            return super().call(*args, **query)
        except client.Unavailable as error:
            self._outage = error
            raise


def queue(request: Any) -> _Queue:
    if not hasattr(request, "nvlink_queue"):
        timeout_s = client.VIEW_TIMEOUT_S if request.method == "GET" else None
        request.nvlink_queue = _Queue(cloud(request), timeout_s)
    found: _Queue = request.nvlink_queue
    return found


def has_queue(request: Any) -> bool:
    try:
        queue(request)
    except client.NoQueue:
        return False
    return True


def rights(request: Any) -> schema.Info | None:
    """What the user may ask of the queue. None for a reader, and where no queue answers."""
    if not hasattr(request, "nvlink_rights"):
        request.nvlink_rights = None
        with contextlib.suppress(exceptions.Error):
            request.nvlink_rights = queue(request).info()
    found: schema.Info | None = request.nvlink_rights
    return found


@contextlib.contextmanager
def reporting(
    request: Any, tell: Callable[[str], object], passing_on: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """End the block at a failure of the cloud, and pass a sentence about it to ``tell``.

    :param passing_on: the failures that are left to an outer block.
    """
    try:
        yield
    except passing_on:
        raise
    except (exceptions.Error, sdk.SDKException, keystone.ClientException) as error:
        if connection.status(error) == 401:
            raise horizon_exceptions.NotAuthenticated from error
        tell(times.localize_report(str(_sentence(request, error))))


def _sentence(request: Any, error: Exception) -> str:
    if isinstance(error, client.NoQueue):
        return str(_("This cloud has no queue, so it has no jobs and no reservations."))
    said = connection.describe(error) or str(error)
    if not isinstance(error, exceptions.DoesNotFit):
        LOG.warning("A GPU panel's call failed: %s", said)
    if isinstance(error, client.Unavailable):
        return _outage(request, _("The queue does not answer."))
    if not isinstance(error, exceptions.Error):
        if (connection.status(error) or 500) >= 500:
            return _outage(request, _does_not_answer(request, error))
        said = connection.detail(error)
    # Horizon may use internal endpoints, whose names are not for tenants.
    return re.sub(r"https?://[^\s,]*[^\s,.:]", _("the service"), said)


def _does_not_answer(request: Any, error: Exception) -> str:
    """Name the service that an error is about. The SDK gives either its address or its type."""
    said = f"{error} {getattr(error, 'url', '')}"
    for service in request.user.service_catalog:
        kind, urls = service["type"], (each["url"] for each in service["endpoints"])
        if any(sign in said for sign in (*urls, f"service {kind}", f"{kind} service")):
            return str(_("The cloud's %s service does not answer.") % kind)
    return str(_("One of the cloud's services does not answer."))


def _outage(request: Any, first: str) -> str:
    if request.method == "GET":
        advice = _("Try again in a moment.")
    else:
        advice = _("See whether your change was made before you ask again.")
    return f"{first} {_('Running servers are not affected.')} {advice}"
