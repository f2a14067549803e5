"""Hosts that are set aside for a project, or for GPU flavors, take no other servers."""

import copy
import uuid

from nova.tests.fixtures import CinderFixture

from nvlink_sched.model import specs
from nvlink_sched.model.refusals import IMAGE_ASKS_FOR_OTHER_HOSTS
from nvlink_sched.operations.publish import isolation
from tests.functional import base
from tests.functional.middleware import MiddlewareCase

OTHER_PROJECT = "0123456789abcdef0123456789abcdef"
THEIRS = isolation.project_spec(OTHER_PROJECT)


class OnDefaultSettings(MiddlewareCase):
    def set_aside(self, host, project=OTHER_PROJECT):
        """As ``flavor publish --dedicate`` does."""
        self.add_traits(host, isolation.project_trait(project))
        name = isolation.PROJECT_HOSTS + project
        return self.isolate(host, name, isolation.project_spec(project))

    def isolate(self, host, name, metadata):
        aggregate = self.add_aggregate(name, [host])
        action = {"set_metadata": {"metadata": metadata}}
        self.api.api_post(f"/os-aggregates/{aggregate['id']}/action", action)
        known = self.scheduler.manager.host_manager.aggs_by_id
        self.until(
            lambda: aggregate["id"] in known and known[aggregate["id"]].metadata, "the aggregate"
        )
        return host

    def image(self, properties):
        image = {**copy.deepcopy(self.glance.images[base.IMAGE]), "id": str(uuid.uuid4())}
        image["properties"].update(properties)
        self.glance.images[image["id"]] = image
        return image["id"]

    def assertImageRefused(self, server):
        self.assertRefused(server, IMAGE_ASKS_FOR_OTHER_HOSTS)
        self.assertNotIn(OTHER_PROJECT, server["fault"]["message"].lower())

    def test_an_image_does_not_open_another_projects_hosts(self):
        self.set_aside(self.add_host())
        shared, image = self.add_host(), self.image(THEIRS)
        for gpus in (2, 0):
            self.assertImageRefused(self.boot(gpus, imageRef=image))
        misspelt = self.image({key.lower(): value for key, value in THEIRS.items()})
        self.assertImageRefused(self.boot(0, imageRef=misspelt))

        get_volume = self.cinder.fake_get

        def with_the_trait(*args, **kwargs):
            return {**get_volume(*args, **kwargs), "volume_image_metadata": dict(THEIRS)}

        self.stub_out("nova.volume.cinder.API.get", lambda _api, *a, **k: with_the_trait(*a, **k))
        volume = {"uuid": CinderFixture.IMAGE_BACKED_VOL, "boot_index": 0}
        volume.update(source_type="volume", destination_type="volume")
        self.assertImageRefused(self.boot(2, imageRef="", block_device_mapping_v2=[volume]))
        self.assertEqual(shared, self.host(self.boot(2)))

    def test_only_a_flavor_or_the_projects_own_image_opens_them(self):
        theirs = self.set_aside(self.add_host())
        ours = self.set_aside(self.add_host(), self.api.project_id)
        own_image = self.image(isolation.project_spec(self.api.project_id))
        self.flags(refuse_early=False, group="nvlink")
        for gpus in (2, 0):
            self.assertRefused(self.boot(gpus))
            self.assertEqual(ours, self.host(self.boot(gpus, imageRef=own_image)))
            # An operator has given this project the other one's private flavor.
            for image in (base.IMAGE, self.image(THEIRS)):
                self.assertEqual(theirs, self.host(self.boot(gpus, THEIRS, imageRef=image)))

    def test_a_server_that_is_there_already_can_leave_and_does_not_return(self):
        theirs, image = self.add_host(), self.image(THEIRS)
        servers = [self.boot(2), self.boot(0), self.boot(2), self.boot(2)]
        self.set_aside(theirs)
        for server in servers:
            rebuilt = self.act(server, "rebuild", {"imageRef": image})
            self.assertEqual(
                ("ACTIVE", theirs, image),
                (rebuilt["status"], self.host(rebuilt), rebuilt["image"]["id"]),
            )
        shared = self.add_host()
        for server in servers[:2]:
            self.act(server, "migrate")
            self.assertEqual(shared, self.host(self.act(server, "confirmResize")))
            again = self.act(server, "migrate")
            self.assertEqual(("ACTIVE", shared), (again["status"], self.host(again)))
        self.assertEqual(shared, self.host(self.act(self.shelve(servers[2]), "unshelve")))
        self.assertEqual(shared, self.host(self.evacuate(servers[3])))

    def test_isolated_gpu_hosts_take_no_server_without_gpus(self):
        self.isolate(self.add_host(), isolation.GPU_HOSTS, {specs.INTERLOCK: "required"})
        self.assertRefused(self.boot(0))
        self.assertRefused(self.boot(0, imageRef=self.image({specs.INTERLOCK: "required"})))
        self.assertOnOneGroup(self.boot(8))

    def test_a_create_cannot_pass_for_a_rebuild(self):
        self.set_aside(self.add_host())
        pretence = {"_nova_check_type": "rebuild"}
        self.assertRefused(self.boot(0, hints=pretence))
        shared = self.add_host()
        server = self.boot(2, hints=pretence)
        self.assertEqual(shared, self.host(server))
        self.assertOnOneGroup(server)

    def test_a_rebuild_on_a_shared_host_does_not_lead_there(self):
        shared = self.add_host()
        self.set_aside(self.add_host())
        server = self.act(self.boot(2), "rebuild", {"imageRef": self.image(THEIRS)})
        self.assertEqual(("ERROR", shared), (server["status"], self.host(server)))
        self.assertEqual(shared, self.host(self.evacuate(server)))


class WithIsolatedAggregates(OnDefaultSettings):
    def setUp(self):
        super().setUp()
        self.flags(enable_isolated_aggregate_filtering=True, group="scheduler")
