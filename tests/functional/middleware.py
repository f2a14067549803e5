"""A cloud with the paste filter in Nova's real API pipeline."""

import json
import os
import re

import fixtures
import nova.conf
from nova.tests.functional.api import client

from nvlink_sched.api import capacity
from tests.functional import base

CONF = nova.conf.CONF


class MiddlewareCase(base.TestCase):
    def setUp(self):
        from nova.api import wsgi  # Nova 29 cannot import this before its API.

        load = wsgi.Loader.__init__

        def with_filter(loader, _path=None):
            with open(CONF.wsgi.api_paste_config) as stream:
                text = re.sub(
                    r"(?m)^(keystone = .* keystonecontext) ", r"\1 nvlink ", stream.read()
                )
            path = os.path.join(self.useFixture(fixtures.TempDir()).path, "api-paste.ini")
            with open(path, "w") as stream:
                stream.write(text + "\n[filter:nvlink]\n")
                stream.write("paste.filter_factory = nvlink_sched.api.middleware:filter_factory\n")
            load(loader, path)

        self.useFixture(fixtures.MockPatchObject(wsgi.Loader, "__init__", with_filter))
        super().setUp()
        rules = {"create": "role:member", "index": "role:reader"}
        self.policy.set_rules(
            {f"os_compute_api:servers:{name}": rule for name, rule in rules.items()},
            overwrite=False,
        )
        self.member = self.api_fixture.api
        self.member.microversion = self.microversion
        self.asked = []
        get = capacity.PlacementReader.get

        def recorded(free, path, **query):
            self.asked.append(query)
            return get(free, path, **query)

        self.useFixture(fixtures.MockPatchObject(capacity.PlacementReader, "get", recorded))

    def post(self, flavor, api=None, path="/servers", **fields):
        server = {"name": "s", "imageRef": base.IMAGE, "networks": "none", "flavorRef": flavor}
        return self.post_text(json.dumps({"server": {**server, **fields}}), api, path)

    def post_text(self, text, api=None, path="/servers"):
        headers = {"Content-Type": "application/json"}
        return (api or self.member).api_request(
            path, check_response_status=None, method="POST", body=text, headers=headers
        )

    def available(self, *flavor, query="", **more):
        wanted = self.flavor(*flavor, **more)
        entries = self.member.api_get(f"/nvlink/availability{query}").body["flavors"]
        self.assertNotRegex(json.dumps(entries), r"host\d|rack")
        return next(entry for entry in entries if entry["id"] == wanted)

    def assertRefusedAtOnce(self, words, *args, **kwargs):
        """A 409 that leaves no server, in the very sentence of the scheduler's fault."""
        before = len(self.api.get_servers(False))
        error = self.assertRaises(client.OpenStackApiException, self.submit, *args, **kwargs)
        self.assertEqual(409, error.response.status_code)
        sentence = error.response.json()["conflictingRequest"]["message"]
        self.assertIn(words, sentence)
        self.assertEqual(before, len(self.api.get_servers(False)))

        self.flags(refuse_early=False, group="nvlink")
        failed = [self.settle(server) for server in self.submit(*args, **kwargs)]
        self.flags(refuse_early=True, group="nvlink")
        self.assertEqual(f"No valid host was found. {sentence}", failed[0]["fault"]["message"])
        self.delete(*failed)
