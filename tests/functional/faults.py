"""Makes Placement fail, as nova-scheduler sees it while it places a request for GPUs."""

import json
import time

import fixtures
import requests
from keystoneauth1 import exceptions
from nova.scheduler.client import report

from nvlink_sched.scheduler import attempt


def _reply(status, text):
    reply = requests.Response()
    reply.status_code, reply._content = status, text.encode()
    return reply


def _error(status):
    body = {"errors": [{"code": "placement.undefined_code", "detail": "injected"}]}
    return lambda _call: _reply(status, json.dumps(body))


def _down(_call):
    raise exceptions.ConnectFailure()


def _timeout(_call):
    raise exceptions.ConnectTimeout()


def _slow(call):
    time.sleep(0.3)
    return call()


def _answer_lost(call):
    call()
    raise exceptions.ConnectFailure()


def _proxy_gave_up(call):
    call()
    return _reply(504, "<html>Gateway Timeout</html>")


KINDS = {
    "down": _down,
    "timeout": _timeout,
    "slow": _slow,
    "409": _error(409),
    "500": _error(500),
    "answer lost": _answer_lost,
    "proxy gave up": _proxy_gave_up,
}
STAGES = {"query": ("get", "/allocation_candidates"), "claim": ("put", "/allocations/")}


class Fault(fixtures.Fixture):
    """Fails every call of a stage, after letting ``spare`` of them through."""

    def __init__(self, stage, kind, spare=0):
        self.stage, self.kind, self.spare = stage, kind, spare
        self.hits = 0

    def _setUp(self):
        method, prefix = STAGES[self.stage]
        original = getattr(report.SchedulerReportClient, method)

        def call(client, url, *args, **kwargs):
            def real():
                return original(client, url, *args, **kwargs)

            if attempt.CURRENT.get() is None or not url.startswith(prefix):
                return real()
            self.spare -= 1
            if self.spare >= 0:
                return real()
            self.hits += 1
            return KINDS[self.kind](real)

        self.useFixture(fixtures.MockPatchObject(report.SchedulerReportClient, method, call))
