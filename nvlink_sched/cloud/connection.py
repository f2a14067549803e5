"""Connect to a cloud, and say in one line why a call to it failed."""

from __future__ import annotations

import openstack
from keystoneauth1 import exceptions as keystone
from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched import exceptions

TIMEOUT_S = 60


def connect(cloud: str | None = None, region: str | None = None) -> Connection:
    """Read ``clouds.yaml`` and ``OS_*`` as the ``openstack`` client does."""
    connection = openstack.connect(cloud=cloud, region_name=region, app_name="nvlink-sched")
    if not connection.config.get_auth_args():
        raise exceptions.Error(
            "No credentials: pass --os-cloud, set OS_CLOUD, or source an openrc file."
        )
    if connection.session.timeout is None:
        connection.session.timeout = TIMEOUT_S
    return connection


def describe(error: BaseException) -> str | None:
    """The line to print for an SDK or Keystone error; None for any other error."""
    if isinstance(error, (sdk.SDKException, keystone.ClientException)):
        return " ".join(str(error).split())
    return None
