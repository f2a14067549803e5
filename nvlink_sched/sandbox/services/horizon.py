"""Horizon, with this project's panels."""

from __future__ import annotations

import os
import secrets
import sys
import types
from typing import Any, Mapping

from werkzeug import test
from werkzeug.middleware.shared_data import SharedDataMiddleware

from nvlink_sched import exceptions
from nvlink_sched.dashboard import enabled
from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.services import common


def serve(layout: SandboxFiles, name: str = "horizon") -> None:
    """:param name: the name of Horizon's port in the sandbox's state."""
    common.serve(layout, name, load(layout))


def load(layout: SandboxFiles, **settings: object) -> Any:
    """Horizon's WSGI application, with its static files.

    :param settings: Django's, in place of the sandbox's.
    """
    static = f"{common.ROOT}/horizon"
    _configure(layout, static, settings)
    from django.core import management, wsgi

    application = wsgi.get_wsgi_application()
    management.call_command("collectstatic", link=True, interactive=False, verbosity=0)
    # The first page compiles the style sheets, which no visitor should wait for.
    login = test.Client(application).get("/auth/login/", base_url="http://127.0.0.1")
    if login.status_code != 200:
        raise exceptions.Error(f"Horizon's login page answers {login.status}.")
    return SharedDataMiddleware(application, {"/static": static})


def _configure(layout: SandboxFiles, static: str, given: Mapping[str, object]) -> None:
    """Horizon looks for settings and plugins in its own package, which we must not change."""
    from openstack_dashboard.local import enabled as local_enabled

    local_enabled.__path__.extend(enabled.__path__)
    settings = types.ModuleType("local.local_settings")
    vars(settings).update(
        ALLOWED_HOSTS=["127.0.0.1", "localhost"],
        # Sessions and compiled styles live here, and the default of 300 entries evicts them.
        CACHES={
            "default": {
                "BACKEND": "django.core.cache.backends.locmem.LocMemCache",
                "OPTIONS": {"MAX_ENTRIES": 100_000},
            }
        },
        LOGGING={
            "version": 1,
            "disable_existing_loggers": False,
            "handlers": {"console": {"class": "logging.StreamHandler"}},
            "root": {"handlers": ["console"], "level": "WARNING"},
        },
        OPENSTACK_KEYSTONE_URL=layout.load().url("keystone"),
        SECRET_KEY=secrets.token_hex(32),
        STATIC_ROOT=static,
    )
    vars(settings).update(given)
    sys.modules[settings.__name__] = settings
    os.environ["DJANGO_SETTINGS_MODULE"] = "openstack_dashboard.settings"
