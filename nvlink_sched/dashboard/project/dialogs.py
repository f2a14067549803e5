"""The panel's forms: launch, queue a job, extend it, and reserve."""

from __future__ import annotations

from typing import Any, Callable, Mapping, TypeVar

from django import urls
from django.utils.translation import gettext_lazy as _
from horizon import forms
from openstack_dashboard.dashboards.project.images import utils as images
from openstack_dashboard.dashboards.project.instances import utils as instances

from nvlink_sched.dashboard import modals, session, times
from nvlink_sched.dashboard.jobs import PRIORITIES
from nvlink_sched.fleet import selectors
from nvlink_sched.operations import jobs, offers, polling
from nvlink_sched.queue import client, schema

T = TypeVar("T")

ANSWER_S = 10
"""How long a form waits for the queue's next decision. After that, the table shows the answer."""


def _count() -> Any:
    return forms.IntegerField(label=_("Servers"), min_value=1, max_value=100_000, initial=1)


def _answer(read: Callable[[], T], is_answered: Callable[[T], bool]) -> T | None:
    return polling.until(lambda: found if is_answered(found := read()) else None, ANSWER_S)


def _script(text: str) -> str:
    """A browser sends each line's end as CRLF, on which a shell script fails."""
    return text.replace("\r\n", "\n")


def _if_cut_short(job: schema.Job) -> str:
    stop = times.local(job.reservation_stops_at)
    return str(_("Its reservation stops it at %s, before its time limit.") % stop) if stop else ""


class LaunchForm(modals.Form):
    name = forms.CharField(label=_("Name"), max_length=255, widget=modals.TextInput)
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
        label=_("Customization Script"), required=False, widget=modals.Textarea({"rows": 2})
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
        script = _script(data["user_data"])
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


class Launch(modals.Dialog):
    form_class = LaunchForm
    page_title = _("Launch GPU Servers")
    submit_label = _("Launch")
    description = _("All the servers start, or none does. Each gets GPUs of one NVLink group.")
    success_url = urls.reverse_lazy("horizon:project:gpus:servers")


class SubmitForm(LaunchForm):
    command = forms.CharField(
        label=_("Command"),
        required=False,
        help_text=_("Each server runs it in a shell, and the job ends with it."),
        widget=modals.Textarea({"rows": 2}),
    )
    time_limit = modals.hours(
        _("Time Limit (Hours)"), required=False, help_text=_("A short job starts sooner.")
    )
    priority = forms.ChoiceField(label=_("Priority"), initial="normal")
    reservation = forms.ChoiceField(label=_("Reservation"), required=False)
    preemptible = forms.BooleanField(
        label=_("Preemptible"), required=False, help_text=_("It yields to others, and counts half.")
    )
    delete_servers = forms.BooleanField(
        label=_("Delete its servers at the end, instead of shelving them"), required=False
    )
    field_order = ("name", "count", "command", "time_limit")

    def prepare(self, request: Any) -> None:
        super().prepare(request)
        queue = session.queue(request)
        allowed = queue.info().priorities
        self.fields["priority"].choices = [each for each in PRIORITIES if each[0] in allowed]
        booked = [
            (each.id, each.name)
            for each in queue.reservations()
            if each.flavor == self.subject and each.state in ("booked", "active")
        ]
        self.fields["reservation"].choices = [("", _("None")), *booked]

    def carry_out(self, request: Any, data: Mapping[str, Any]) -> str:
        new = client.new_job(
            self.servers(data),
            [self.initial["flavor_id"]],
            time_limit_s=data["time_limit"] and data["time_limit"] * modals.HOUR_S,
            priority=data["priority"],
            preemptible=data["preemptible"],
            delete_servers=data["delete_servers"],
            reservation_id=data["reservation"] or None,
            command=_script(data["command"]) or None,
        )
        job = session.queue(request).submit(new)
        self.warning = _if_cut_short(job)
        return str(_("Queued %s.") % job.name)


class Submit(modals.Dialog):
    form_class = SubmitForm
    page_title = submit_label = _("Queue Job")
    description = _(
        "The job's servers start together, in its turn. At its time limit, or when it is "
        "preempted, they get notice, and are shut down and shelved."
    )
    success_url = urls.reverse_lazy("horizon:project:gpus:jobs")


class ExtendForm(modals.Form):
    hours = modals.hours(_("More Hours"), initial=1)

    def prepare(self, request: Any) -> None:
        self.subject = session.queue(request).job(str(self.initial["job_id"])).name

    def carry_out(self, request: Any, data: Mapping[str, Any]) -> str:
        queue = session.queue(request)
        asked = queue.extend(self.initial["job_id"], data["hours"] * modals.HOUR_S)
        job = _answer(lambda: queue.job(asked.id), lambda job: not job.pending_time_limit_s)
        if job is None:
            return str(_("Asked to extend %s. This list will show the answer.") % asked.name)
        client.check_extended(job)
        self.warning = _if_cut_short(job)
        parts = {"name": job.name, "limit": times.duration(job.time_limit_s)}
        done = _("The time limit of %(name)s is now %(limit)s.") % parts
        if job.stops_at and not self.warning:
            return f"{done} {_('It stops at %s.') % times.local(job.stops_at)}"
        return str(done)


class Extend(modals.Dialog):
    form_class = ExtendForm
    page_title = _("Extend Job")
    submit_label = _("Extend")
    description = _("The queue refuses if the job's GPUs are promised to others by then.")

    def get_success_url(self) -> Any:
        return urls.reverse("horizon:project:gpus:job", args=[self.kwargs["job_id"]])

    get_cancel_url = get_success_url


class ReserveForm(modals.Form):
    name = forms.CharField(label=_("Name"), max_length=255, widget=modals.TextInput)
    flavor = forms.ChoiceField(label=_("Flavor"))
    count = _count()
    start = modals.StartField()
    hours = modals.hours(_("Hours"))

    def prepare(self, request: Any) -> None:
        models = session.queue(request).info().bookable_models
        found = selectors.gpu_flavors(offers.flavors(session.cloud(request)))
        self.fields["flavor"].choices = [
            (each.flavor.id, each.flavor.name)
            for each in found
            if models is None or each.model in models
        ]

    def carry_out(self, request: Any, data: Mapping[str, Any]) -> str:
        queue = session.queue(request)
        start, end = client.period(data["start"], data["hours"] * modals.HOUR_S)
        new = schema.NewReservation(data["name"], data["flavor"], start, end, count=data["count"])
        asked = queue.reserve(new)
        booking = _answer(lambda: queue.reservation(asked.id), lambda r: r.state != "pending")
        if booking is None:
            return str(_("Asked for %s. This list will show the answer.") % asked.name)
        client.check_booked(booking)
        return str(_("Booked %s.") % booking.name)


class Reserve(modals.Dialog):
    form_class = ReserveForm
    page_title = submit_label = _("Create Reservation")
    description = _(
        "Book GPUs ahead, then queue a job that names the reservation. One that has no job "
        "soon after its start expires."
    )
    success_url = urls.reverse_lazy("horizon:project:gpus:reservations")
