"""What uWSGI loads for ``benchmarks.horizon``: the sandbox's Horizon, with memcached."""

import os

from django.core.cache import cache

from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.services import horizon

MEMCACHED = {
    "BACKEND": "django.core.cache.backends.memcached.PyMemcacheCache",
    "LOCATION": os.environ["NVLINK_MEMCACHED"],
}
application = horizon.load(SandboxFiles(), CACHES={"default": MEMCACHED})
cache.close()  # The workers must not share this connection.
SandboxFiles().ready("uwsgi").touch()
