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
from nvlink_sched.queue import client

LOG = logging.getLogger(__name__)


def cloud(request: Any) -> Connection:
    """A connection with the user's token, catalog and region. It lasts for one request."""
    if not hasattr(request, "nvlink_cloud"):
        verify = not settings.OPENSTACK_SSL_NO_VERIFY and (settings.OPENSTACK_SSL_CACERT or True)
        request.nvlink_cloud = Connection(
            session=session.Session(
                _login(request.user), verify=verify, timeout=connection.TIMEOUT_S
            ),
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


def queue(request: Any) -> client.Client:
    return client.Client(cloud(request))


def has_queue(request: Any) -> bool:
    try:
        queue(request)
    except client.NoQueue:
        return False
    return True


@contextlib.contextmanager
def reporting(
    tell: Callable[[str], object], passing_on: tuple[type[Exception], ...] = ()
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
        tell(_sentence(error))


def _sentence(error: Exception) -> str:
    if isinstance(error, client.NoQueue):
        return str(_("This cloud has no queue, so it has no jobs and no reservations."))
    said = connection.describe(error) or str(error)
    if not isinstance(error, exceptions.DoesNotFit):
        LOG.warning("A GPU panel's call failed: %s", said)
    if isinstance(error, client.Unavailable):
        return str(
            _(
                "The queue does not answer. Running servers are not affected. "
                "If you asked for a change, see whether it was made before you ask again."
            )
        )
    if isinstance(error, sdk.HttpException) and (error.status_code or 500) < 500:
        said = connection.detail(error)
    # Horizon may use internal endpoints, whose names are not for tenants.
    return re.sub(r"https?://[^\s,]*[^\s,.:]", _("the service"), said)
