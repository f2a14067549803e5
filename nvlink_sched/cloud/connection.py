"""Connect to a cloud, and say in one line why a call to it failed."""

from __future__ import annotations

import getpass
import os
import re
import sys
from typing import Any, Callable, Iterator
from urllib import parse

import yaml
from keystoneauth1 import exceptions as keystone
from openstack import config
from openstack import exceptions as sdk
from openstack.connection import Connection

from nvlink_sched import exceptions

TIMEOUT_S = 90
"""Longer than the minute that Nova waits for a silent cell."""

_NO_CREDENTIALS = "No credentials: pass --os-cloud, set OS_CLOUD, or source an openrc file."
_REFUSED_LOGIN = (
    "The cloud did not accept these credentials: the token has expired, or the user, password or "
    "project is wrong. Log in again."
)
_LONGEST_DETAIL = 400


def connect(
    cloud: str | None = None, region: str | None = None, os_password: bool = True
) -> Connection:
    """Read ``clouds.yaml`` and ``OS_*`` as the ``openstack`` client does. Calls nothing yet.

    :param os_password: whether OS_PASSWORD is meant for this cloud, if its entry has none.
    """

    def password(prompt: str | None = None) -> str:
        found = os.environ.get("OS_PASSWORD") if os_password else None
        if not found and sys.stdin is not None and sys.stdin.isatty():
            found = getpass.getpass(f"Password for {cloud or 'OpenStack'}: ")
        if not found:
            remedy = ", or set OS_PASSWORD" if os_password else ""
            raise exceptions.Error(f"No password: put it in clouds.yaml{remedy}.")
        return found

    def settings(validate: bool) -> Any:
        loader = config.OpenStackConfig(app_name="nvlink-sched", pw_func=password)
        return loader.get_one(cloud, validate=validate, region_name=region)

    return connect_with(settings)


def connect_with(settings: Callable[[bool], Any]) -> Connection:
    """Connect to the SDK's ``CloudRegion`` that ``settings(validate)`` gives."""
    try:
        # Validation would ask for a password before it noticed that there is no cloud at all.
        given = settings(False).config
        # `openstack` leaves its options and OS_* at the top level until it validates them.
        auth = {**given, **(given.get("auth") or {})}
        if not (auth.get("auth_url") or auth.get("endpoint")):
            raise exceptions.Error(_NO_CREDENTIALS)
        connection = Connection(config=settings(True))
        session = connection.session
    except yaml.MarkedYAMLError as error:
        # Newer releases of the SDK log this and go on to the next file.
        mark = error.problem_mark
        source, line = (mark.name, mark.line + 1) if mark else ("clouds.yaml", None)
        raise exceptions.InputError(source, line, "this is not valid YAML.") from None
    if session.timeout is None:
        session.timeout = TIMEOUT_S
    return connection


def status(error: BaseException) -> int | None:
    """The HTTP status behind an SDK or Keystone error."""
    return getattr(error, "status_code", None) or getattr(error, "http_status", None)


def detail(error: BaseException) -> str:
    """What the service itself said, as one short line."""
    said = getattr(error, "details", None) or getattr(error, "message", None) or error
    text = " ".join(str(said).split())
    return text if len(text) <= _LONGEST_DETAIL else text[:_LONGEST_DETAIL] + "..."


def describe(error: BaseException) -> str | None:
    """The line to print for an SDK or Keystone error; None for any other error."""
    if not isinstance(error, (sdk.SDKException, keystone.ClientException)):
        return None
    # Both libraries wrap what really went wrong, often twice.
    for cause in reversed(list(_causes(error))):
        line = _unreachable(cause) or _refused(cause)
        if line:
            return line
    if isinstance(error, (keystone.MissingRequiredOptions, keystone.OptionError)):
        return f"Incomplete credentials: {detail(error)}. Check clouds.yaml or the OS_* variables."
    if isinstance(error, sdk.ConfigException):
        return f"{detail(error).rstrip('.')}. Check --os-cloud, --os-region-name and clouds.yaml."
    if isinstance(error, (keystone.EndpointNotFound, sdk.ServiceDisabledException)):
        return f"{detail(error).rstrip('.')}. Check the region and the cloud's service catalog."
    if isinstance(error, (keystone.DiscoveryFailure, sdk.ServiceDiscoveryException)):
        return f"Cannot reach an OpenStack API there: {detail(error)}"
    if status(error):
        return f"{_origin(error)} answered HTTP {status(error)}: {detail(error)}"
    return detail(error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _origin(error: BaseException) -> str:
    """The scheme, host and port that an error is about."""
    url = getattr(error, "url", None)
    if not url:
        match = re.search(r"https?://[^\s,]+", str(error))
        url = match[0].rstrip(":.") if match else ""
    parts = parse.urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}" if parts.netloc else "the cloud"


def _unreachable(error: BaseException) -> str | None:
    if isinstance(error, keystone.SSLError):
        return f"Cannot reach {_origin(error)}: TLS failed. Check cacert in clouds.yaml."
    if isinstance(error, keystone.ConnectionError):
        why = "it timed out" if isinstance(error, keystone.ConnectTimeout) else "no connection"
        return f"Cannot reach {_origin(error)}: {why}. Check the address and that the API is up."
    return None


def _refused(error: BaseException) -> str | None:
    code, said = status(error), detail(error)
    # Keystone answers 404 when it is asked to renew a token that has expired.
    if code == 401 or (code == 404 and re.search(r"(validate|recognize|find).* token", said)):
        return _REFUSED_LOGIN
    if code == 403 and re.search("policy|not authorized|access was denied", said, re.IGNORECASE):
        return f"These credentials may not do this; it needs an administrator's. {said}"
    if code == 406:
        return f"The API at {_origin(error)} is too old: Nova 29 or later is needed. {said}"
    return None
