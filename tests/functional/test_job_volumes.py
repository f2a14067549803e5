"""Nova takes the create call of a job with ``--volume``. Cinder is Nova's stand-in."""

import base64
import importlib.util
import json
import types
import unittest
import uuid

from nvlink_sched.queue import schema
from tests import local_guest
from tests.functional import base

VOLUME = str(uuid.uuid4())


def server_of(is_multiattach=False, **fields):
    from nvlink_sched.queue.api import work

    found = types.SimpleNamespace(id=VOLUME, is_multiattach=is_multiattach)
    cinder = types.SimpleNamespace(find_volume=lambda *_, **__: found)
    new = schema.NewJob(
        "j", "t", ["f"], "i", command="ls", volumes=[schema.Volume("data")], **fields
    )
    server = {"imageRef": base.IMAGE}
    work.add_to(server, types.SimpleNamespace(block_storage=cinder), new)
    return server


@unittest.skipUnless(importlib.util.find_spec("flask"), "needs the `queue` extra")
class JobVolumes(base.TestCase):
    def test_the_volume_is_attached_and_outlasts_the_server(self):
        self.add_host()
        server = self.boot(2, **server_of())
        self.assertEqual("ACTIVE", server["status"], server.get("fault"))
        attached = server["os-extended-volumes:volumes_attached"]
        self.assertEqual([{"id": VOLUME, "delete_on_termination": False}], attached)

    def test_several_servers_share_only_a_multiattach_volume_and_only_read_it(self):
        from werkzeug.exceptions import BadRequest

        for fields in ({"count": 2}, {"array": "1-2"}):
            refusal = self.assertRaises(BadRequest, server_of, **fields)
            self.assertIn("only if its type is multiattach", refusal.description)
        files = local_guest.runner_files(base64.b64decode(server_of(True, count=2)["user_data"]))
        expected = [{"id": VOLUME, "path": "/data", "read_only": True}]
        self.assertEqual(expected, json.loads(files["work.json"])["volumes"])
