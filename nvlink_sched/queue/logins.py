"""The queue's two ways into the cloud: as itself, and as a tenant who has given it a trust."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator

import cachetools
from keystoneauth1 import exceptions as keystone
from keystoneauth1 import loading
from openstack.connection import Connection
from oslo_config import cfg

from nvlink_sched import exceptions
from nvlink_sched.cloud import connection
from nvlink_sched.queue.conf import LOGIN

_SCOPES = (
    *("project_id", "project_name", "project_domain_id", "project_domain_name"),
    *("domain_id", "domain_name", "system_scope"),
)
_REFUSALS = (keystone.BadRequest, keystone.Unauthorized, keystone.Forbidden, keystone.NotFound)
_REUSE_S = 60


class BadTrust(exceptions.Error):
    """The trust, its user or its project is deleted, or the user has lost the trust's roles."""


class Logins:
    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._conf = conf
        self._discovered: dict[str, Any] = {}
        self._recent: cachetools.TTLCache[str, Any] = cachetools.TTLCache(1024, _REUSE_S)
        """The last login with each trust."""
        self._lock = threading.Lock()
        self.own = self._connect()

    def _connect(self, auth: Any = None, **scope: Any) -> Connection:
        settings = self._conf[LOGIN]
        auth = auth or loading.load_auth_from_conf_options(self._conf, LOGIN, **scope)
        if auth is None:
            raise exceptions.Error(f"Set auth_type and the queue's login in [{LOGIN}].")
        session = loading.load_session_from_conf_options(
            self._conf,
            LOGIN,
            auth=auth,
            timeout=settings.timeout or connection.TIMEOUT_S,
            discovery_cache=self._discovered,
        )
        return Connection(
            session=session, region_name=settings.region_name, interface=settings.interface
        )

    def as_caller(self, auth: Any) -> Connection:
        """:param auth: keystonemiddleware's plugin for a request's own token."""
        return self._connect(auth)

    @contextlib.contextmanager
    def as_tenant(self, trust_id: str, may_reuse: bool = False) -> Iterator[Connection]:
        """:param may_reuse: take a token of the last minute, which spares Keystone a password hash.
        Such a login does not show that the trust still works.
        """
        with self._lock:
            if not may_reuse:
                self._recent.pop(trust_id, None)
            reused = self._recent.get(trust_id)
        with self._connect(reused, trust_id=trust_id, **dict.fromkeys(_SCOPES)) as cloud:
            try:
                cloud.session.get_token()
            except _REFUSALS as error:
                # Test the queue's own login first: a wrong password must not fail every job.
                with self._connect() as afresh:
                    afresh.session.get_token()
                raise BadTrust("Keystone does not let the queue use this trust.") from error
            with self._lock:
                self._recent.setdefault(trust_id, cloud.session.auth)
            yield cloud
