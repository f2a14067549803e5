"""A cloud with a queue. Each test must leave no hold and no trust behind."""

import dataclasses
import datetime
import textwrap

import openstack
import psutil
from openstack import exceptions as sdk

from nvlink_sched.cloud import holds
from nvlink_sched.queue import client, schema
from nvlink_sched.sandbox import cloud as sandbox_cloud
from nvlink_sched.sandbox import configs, layout, options
from tests.sandbox import base
from tests.sandbox.tenants import steps

PATIENCE_S = 120
BRISK = """
    [queue]
    interval_seconds = 0.5
    notice_seconds = 2
    min_run_seconds = 1
    retry_seconds = 1
"""
IMPATIENT = """
lease_seconds = 2
start_seconds = 8
stop_seconds = 4
lost_seconds = 6
power_off_grace_seconds = 4
failure_grace_seconds = 6
"""
SHELVED = "SHELVED_OFFLOADED"


def with_queue(topology, settings="", **more):
    text = textwrap.dedent(BRISK) + settings
    return options.Options(topology, fabric_hook=False, queue=True, queue_conf=text, **more)


class Steps(steps.Steps):
    def setUp(self):
        super().setUp()
        self.queue = client.Client(self.admin)
        self.addCleanup(self.clear)

    def clear(self):
        for each in self.queue.reservations(all_projects="true"):
            self.queue.call("DELETE", f"/reservations/{each.id}", schema.Reservation)
        for job in self.queue.jobs(all_projects="true"):
            self.queue.cancel(job.id, delete_servers=True)
        self.until(lambda: not self.trusts(), "every trust to go")
        self.until(lambda: not holds.names(self.admin), "every hold to go")

    def until(self, probe, what):
        return base.wait_for(probe, what, PATIENCE_S)

    def configure(self, settings):
        """More lines of [queue], for this test."""
        self.addCleanup(self._restart_with, "")
        self._restart_with(settings)

    def _restart_with(self, settings):
        text = f"{self.options.queue_conf}\n{settings}"
        self.sandbox.configure(dataclasses.replace(self.options, queue_conf=text))
        self.sandbox.restart(sandbox_cloud.QUEUE)

    def submit(self, name, flags, cloud=base.ALICE, **how):
        """The job's id, or what a refusal said."""
        image = "" if "--image" in flags else "--image sandbox"
        result = self.cli(f"job submit {name} {image} --no-network {flags}", cloud, **how)
        return result.err if result.code else result.rows["id"]

    def job(self, key, **wanted):
        """The job, once its fields have those values."""
        last = None

        def arrived():
            nonlocal last
            last = self.queue.job(key)
            if all(getattr(last, name) == value for name, value in wanted.items()):
                return last
            is_final = last.state in client.OVER and not last.cleanup
            self.assertFalse(is_final, f"not {wanted}: {last}")

        try:
            return self.until(arrived, wanted)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{last}") from None

    def run_job(self, name, flags, cloud=base.ALICE):
        return self.job(self.submit(name, flags, cloud), state="running")

    def tidied(self, key, state):
        """The job, once it is in that state and its servers have given their GPUs back."""
        return self.job(key, state=state, cleanup=None)

    def allow_bookings(self, project, allowance="h100=16"):
        self.cli(f"share set {project} --booking-allowance {allowance}")
        model = allowance.partition("=")[0]
        self.addCleanup(self.cli, f"share set {project} --booking-allowance {model}=0")

    def set_quota(self, cloud, **limits):
        path = f"/os-quota-sets/{self.connections[cloud].current_project_id}"
        sdk.raise_from_response(self.admin.compute.put(path, json={"quota_set": limits}))
        self.addCleanup(self.admin.compute.delete, path)

    def fail_requests(self, service, rule):
        """Returns a function that mends the service."""
        path = self.sandbox.layout.failing_requests(service)
        path.write_text(rule)
        self.addCleanup(path.unlink, missing_ok=True)
        return path.unlink

    def force_down(self, host, is_down=True):
        (service,) = self.admin.compute.services(host=host, binary="nova-compute")
        self.admin.compute.update_service_forced_down(service, forced=is_down)

    def process_of(self, name):
        return next(psutil.Process(s.pid) for s in self.sandbox.services() if s.name == name)

    def client_for(self, user, password, project, **more):
        login = configs.login(self.sandbox.state, "alice")
        login.update(username=user, password=password, project_name=project)
        cloud = openstack.connect(
            load_yaml_config=False,
            load_envvars=False,
            auth=login,
            region_name=layout.REGION,
            **more,
        )
        cloud.session.session.trust_env = False
        return client.Client(cloud)

    @staticmethod
    def new_job(flavor, name="job", **terms):
        return schema.NewJob(name, "", [flavor], layout.IMAGE, networks=None, **terms)

    @staticmethod
    def new_reservation(flavor, ahead_s, length_s=3600):
        start = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=ahead_s)
        return schema.NewReservation("booking", flavor, *client.period(start, length_s))

    def own_flavor(self, name, alias, extra_specs=None, **sizes):
        flavor = self.create_flavor(name, alias, extra_specs, **sizes)
        self.addCleanup(self.admin.compute.delete_flavor, flavor)
        return flavor

    def own_image(self, name, cloud=base.ALICE, **fields):
        formats = {"disk_format": "raw", "container_format": "bare"}
        made = self.connections[cloud].image.post(
            "/images", json={"name": name, **formats, **fields}
        )
        path = f"/images/{made.json()['id']}"
        self.addCleanup(self.admin.image.delete, path)
        octets = {"Content-Type": "application/octet-stream"}
        self.admin.image.put(f"{path}/file", data=bytes(512), headers=octets)
        return made.json()["id"]

    def images_of(self, server_id):
        """The owner and status of each image that has been made of a server."""
        query = {"instance_uuid": server_id, "visibility": "all"}
        listed = self.admin.image.get("/images", params=query).json()["images"]
        return [(each["owner"], each["status"]) for each in listed]

    def statuses(self, server_ids):
        return [self.server(each).status for each in server_ids]

    def billed(self):
        """The GPUs that each server or reservation is being billed for, by its id."""
        now = datetime.datetime.now(datetime.timezone.utc).replace(microsecond=0)
        period = (now - datetime.timedelta(seconds=1), now + datetime.timedelta(seconds=1))

        def caught_up():
            usage = self.queue.usage(*period, "server", None)
            return usage.recorded_until and usage.recorded_until >= period[1] and usage

        rows = self.until(caught_up, "the ledger").rows
        return {each.server_id: each.gpus_now for each in rows if each.gpus_now}

    def server(self, server_id):
        return self.admin.compute.get_server(server_id)

    def actions(self, server):
        """What has been done to a server, in order."""
        listed = self.admin.compute.server_actions(getattr(server, "id", server))
        return [each.action for each in listed][::-1]

    def trusts(self):
        trustee = self.queue.call("GET", "/info", schema.Info).trustee_user_id
        return list(self.admin.identity.trusts(trustee_user_id=trustee))

    def held(self, host):
        """For each GPU of a host that has a hold: its state, and the hold's kind."""
        rows = self.cli(f"host show {host}").rows
        return [(row["state"], row["held_for"]) for row in rows if row["held_for"]]

    def fill(self, host, *sizes, cloud=base.ADMIN):
        return [self.boot(f"gpu.h100.x{size}", cloud, host=host) for size in sizes]
