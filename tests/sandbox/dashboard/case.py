"""A sandbox with Horizon and the queue, and a browser for each user."""

import datetime

from nvlink_sched.cloud import holds as cloud_holds
from nvlink_sched.operations import jobs
from nvlink_sched.queue import client, schema
from nvlink_sched.sandbox import options
from tests.sandbox import base
from tests.sandbox.dashboard import browser

MARKUP = "{$ 6*7 $}<img src=x onerror=throw(1)>"
AS_TEXT = "{% 6*7 %}<img src=x onerror=throw(1)>"
"""Horizon replaces the brackets that AngularJS would evaluate."""
TABS = ("", "servers/", "jobs/", "jobs/past/", "reservations/")
SERVER = {"image": "sandbox", "networks": "sandbox"}
UTC = datetime.timezone.utc
HOST = "hgx-1"


class DashboardCase(base.SandboxTestCase):
    options = options.Options(horizon=True, queue=True)

    @classmethod
    def setUpClass(cls):
        if missing := browser.what_is_missing():
            raise cls.skipException(f"not installed: {', '.join(missing)}")
        super().setUpClass()
        cls.chromium = browser.launch(cls.addClassCleanup)

    def setUp(self):
        super().setUp()
        if not any(each.name.startswith("gpu.") for each in self.admin.compute.flavors()):
            self.nvlink("flavor", "publish", "--apply")
        self.addCleanup(self.delete)

    def visit(self, user, horizon="horizon"):
        visitor = browser.Visitor(self.chromium, self.sandbox, user, horizon)
        self.addCleanup(visitor.context.close)
        self.addCleanup(self.assertEqual, [], visitor.script_errors)
        return visitor

    def until(self, visitor, path, table, heading, wanted):
        def shows_it():
            return visitor.open(path).column(table, heading) == wanted

        base.wait_for(shows_it, f"{heading} of {path} to be {wanted}")

    def follows(self, visitor, table, heading, wanted):
        """As ``until``, without a reload."""
        visitor.page.evaluate("window.isTheSamePage = true")
        base.wait_for(lambda: visitor.column(table, heading) == wanted, f"{heading} {wanted}", 90)
        self.assertTrue(visitor.page.evaluate("window.isTheSamePage"))

    def queue(self, cloud=base.ADMIN):
        return client.Client(self.connections[cloud])

    def allow_bookings(self, cloud):
        """Set up a project for a test that books. Every such test calls this first."""
        allowance = schema.ShareChange(booking_allowance={"h100": 64})
        self.queue(base.ADMIN).set_share(self.connections[cloud].current_project_id, allowance)
        self.addCleanup(self.empty_the_queue)

    def book_tomorrow(self, name, cloud, count=1, state="booked", flavor="gpu.h100.x1", hours=1):
        queue = self.queue(cloud)
        period = client.period(
            datetime.datetime.now(UTC) + datetime.timedelta(days=1), hours * 3600
        )
        booking = queue.reserve(schema.NewReservation(name, flavor, *period, count))
        base.wait_for(lambda: queue.reservation(booking.id).state == state, f"booking {name}")
        return booking

    def queue_job(self, name, cloud, flavor="gpu.h100.x1", **terms):
        self.addCleanup(self.empty_the_queue)
        servers = jobs.Job(name=name, count=1, image="sandbox", networks=None)
        new = client.new_job(servers, [flavor], time_limit_s=1800, **terms)
        return self.queue(cloud).submit(new)

    def wait_for_job(self, job, state):
        base.wait_for(lambda: self.queue().job(job.id).state == state, f"{job.name} to be {state}")
        return self.queue().job(job.id)

    def empty_the_queue(self):
        queue = self.queue()
        for job in queue.jobs(all_projects="true"):
            queue.cancel(job.id, delete_servers=True)
        for booking in queue.reservations(all_projects="true"):
            queue.delete_reservation(booking.id)
        base.wait_for(lambda: not list(queue.jobs(all_projects="true")), "every job to end")
        base.wait_for(lambda: not cloud_holds.names(self.admin), "every hold to go")

    def provider(self, host):
        return self.admin.placement.find_resource_provider(host, ignore_missing=False)

    def address(self, gpu):
        return self.options.topology.kind_of(HOST).gpus[gpu].address

    def assertOnlyText(self, visitor):
        self.assertIn(AS_TEXT, visitor.page.inner_text("#content_body"))
        self.assertEqual(0, visitor.page.locator("img[src=x]").count())

    def assertFits(self, visitor, name):
        """The page does not scroll sideways, on a laptop or on a phone."""
        for width in (390, 1280):
            visitor.page.set_viewport_size({"width": width, "height": 800})
            visitor.photograph(f"{name}-{width}")
            self.assertEqual(width, visitor.width, name)
