"""The panel's forms: launch, queue a job, extend it, and reserve."""

from __future__ import annotations

from typing import Any, Callable, Mapping, TypeVar

from django import urls
from django.utils import timezone
from django.utils.translation import gettext_lazy as _
from horizon import forms
from openstack_dashboard.dashboards.project.images import utils as images
from openstack_dashboard.dashboards.project.instances import utils as instances

from nvlink_sched.dashboard import pages, session
from nvlink_sched.fleet import selectors
from nvlink_sched.operations import jobs, offers, polling
from nvlink_sched.queue import client, schema

T = TypeVar("T")

ANSWER_S = 10
"""How long a form waits for the queue's next decision. After that, the table shows the answer."""
_HOUR_S = 3600


def _hours(label: str, **options: Any) -> Any:
    return forms.FloatField(
        label=label, min_value=0.01, max_value=schema.LONGEST_S // _HOUR_S, **options
    )


def _count() -> Any:
    return forms.IntegerField(label=_("Servers"), min_value=1, max_value=100_000, initial=1)


def _answer(read: Callable[[], T], is_answered: Callable[[T], bool]) -> T | None:
    return polling.until(lambda: found if is_answered(found := read()) else None, ANSWER_S)


class LaunchForm(pages.Form):
    name = forms.CharField(label=_("Name"), max_length=255, widget=pages.TextInput)
    count = _count()
    image = forms.ChoiceField(label=_("Image"))
    networks = forms.MultipleChoiceField(
        label=_("Networks"), required=False, help_text=_("With none, Nova chooses.")
    )
    security_groups = forms.MultipleChoiceField(
        label=_("Security Groups"), required=False, help_text=_("With none, the default applies.")
    )
    key_name = forms.ChoiceField(label=_("Key Pair"), required=False)
    user_data = forms.CharField(
        label=_("Customization Script"), required=False, widget=pages.Textarea({"rows": 2})
    )

    def prepare(self, request: Any) -> None:
        cloud, project = session.cloud(request), request.user.project_id
        self.subject = cloud.compute.get_flavor(self.initial["flavor_id"]).name
        usable = (i for i in images.get_available_images(request, project) if i.status == "active")
        # A browser selects the first choice, and the first image is the project's newest: often
        # the snapshot of a shelved server.
        self.fields["image"].choices = [
            ("", _("Select an image")),
            *((image.id, image.name or image.id) for image in usable),
        ]
        self.fields["networks"].choices = instances.network_field_data(request)
        self.fields["key_name"].choices = instances.keypair_field_data(request, True)
        groups = cloud.network.security_groups(project_id=project)
        self.fields["security_groups"].choices = [(group.id, group.name) for group in groups]

    def servers(self, data: Mapping[str, Any]) -> jobs.Job:
        # A browser sends each line's end as CRLF, on which a shell script fails.
        script = data["user_data"].replace("\r\n", "\n")
        return jobs.Job(
            name=data["name"],
            count=data["count"],
            image=data["image"],
            networks=tuple(data["networks"]),
            key_name=data["key_name"] or None,
            security_groups=tuple(data["security_groups"]),
            user_data=f"{script}\n".encode() if script else None,
        )

    def carry_out(self, request: Any, data: Mapping[str, Any]) -> str:
        cloud = session.cloud(request)
        body = jobs.request(cloud, self.servers(data))
        for each in jobs.creates(body, self.initial["flavor_id"], (), None):
            jobs.send(cloud, "/servers", each)
        return str(_("Launching %s.") % data["name"])


class Launch(pages.Dialog):
    form_class = LaunchForm
    page_title = _("Launch GPU Servers")
    submit_label = _("Launch")
    description = _("All the servers start, or none does. Each gets GPUs of one NVLink group.")
    success_url = urls.reverse_lazy("horizon:project:gpus:servers")


class SubmitForm(LaunchForm):
    time_limit = _hours(
        _("Time Limit (Hours)"), required=False, help_text=_("A short job starts sooner.")
    )
    priority = forms.ChoiceField(
        label=_("Priority"),
        choices=(("low", _("Low")), ("normal", _("Normal")), ("high", _("High"))),
        initial="normal",
    )
    reservation = forms.ChoiceField(label=_("Reservation"), required=False)
    preemptible = forms.BooleanField(
        label=_("Preemptible"), required=False, help_text=_("It yields to others, and counts half.")
    )
    delete_servers = forms.BooleanField(
        label=_("Delete its servers at the end, instead of shelving them"), required=False
    )
    field_order = ("name", "count", "time_limit")

    def prepare(self, request: Any) -> None:
        super().prepare(request)
        booked = [(each.id, each.name) for each in session.queue(request).reservations()]
        self.fields["reservation"].choices = [("", _("None")), *booked]

    def carry_out(self, request: Any, data: Mapping[str, Any]) -> str:
        new = client.new_job(
            self.servers(data),
            [self.initial["flavor_id"]],
            time_limit_s=data["time_limit"] and data["time_limit"] * _HOUR_S,
            priority=data["priority"],
            preemptible=data["preemptible"],
            delete_servers=data["delete_servers"],
            reservation_id=data["reservation"] or None,
        )
        return str(_("Queued %s.") % session.queue(request).submit(new).name)


class Submit(pages.Dialog):
    form_class = SubmitForm
    page_title = submit_label = _("Queue Job")
    description = _(
        "The job's servers start together, in its turn. At its time limit, or when it is "
        "preempted, they get notice, and are shut down and shelved."
    )
    success_url = urls.reverse_lazy("horizon:project:gpus:jobs")


class ExtendForm(pages.Form):
    hours = _hours(_("More Hours"), initial=1)

    def prepare(self, request: Any) -> None:
        self.subject = session.queue(request).job(str(self.initial["job_id"])).name

    def carry_out(self, request: Any, data: Mapping[str, Any]) -> str:
        queue = session.queue(request)
        asked = queue.extend(self.initial["job_id"], data["hours"] * _HOUR_S)
        job = _answer(lambda: queue.job(asked.id), lambda job: not job.pending_time_limit_s)
        if job is None:
            return str(_("Asked to extend %s. This list will show the answer.") % asked.name)
        client.check_extended(job)
        return str(_("Extended %s.") % job.name)


class Extend(pages.Dialog):
    form_class = ExtendForm
    page_title = _("Extend Job")
    submit_label = _("Extend")
    description = _("The queue refuses if the job's GPUs are promised to others by then.")
    success_url = urls.reverse_lazy("horizon:project:gpus:jobs")


class ReserveForm(pages.Form):
    name = forms.CharField(label=_("Name"), max_length=255, widget=pages.TextInput)
    flavor = forms.ChoiceField(label=_("Flavor"))
    count = _count()
    start = forms.DateTimeField(
        required=False,
        help_text=_("Leave it empty to start now."),
        widget=forms.DateTimeInput({"type": "datetime-local"}),
    )
    hours = _hours(_("Hours"))

    def prepare(self, request: Any) -> None:
        self.fields["start"].label = _("Start (%s)") % timezone.get_current_timezone_name()
        found = selectors.gpu_flavors(offers.flavors(session.cloud(request)))
        self.fields["flavor"].choices = [(each.flavor.id, each.flavor.name) for each in found]

    def carry_out(self, request: Any, data: Mapping[str, Any]) -> str:
        queue, start = session.queue(request), data["start"] or timezone.now()
        start, end = client.period(start, data["hours"] * _HOUR_S)
        new = schema.NewReservation(data["name"], data["flavor"], start, end, count=data["count"])
        asked = queue.reserve(new)
        booking = _answer(lambda: queue.reservation(asked.id), lambda r: r.state != "pending")
        if booking is None:
            return str(_("Asked for %s. This list will show the answer.") % asked.name)
        client.check_booked(booking)
        return str(_("Booked %s.") % booking.name)


class Reserve(pages.Dialog):
    form_class = ReserveForm
    page_title = submit_label = _("Create Reservation")
    description = _(
        "Book GPUs ahead, then queue a job that names the reservation. One that has no job "
        "soon after its start expires."
    )
    success_url = urls.reverse_lazy("horizon:project:gpus:reservations")
