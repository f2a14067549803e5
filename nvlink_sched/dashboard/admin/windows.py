"""List maintenance windows, make one, return its hosts, and call it off."""

from __future__ import annotations

import math
import time
from typing import Any, Mapping, Sequence

from django import urls
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy
from horizon import forms, tables
from openstack_dashboard.dashboards.project.images import utils as images

from nvlink_sched import exceptions
from nvlink_sched.dashboard import actions, modals, pages, session
from nvlink_sched.dashboard.admin import snapshots
from nvlink_sched.files.lists import listed
from nvlink_sched.fleet.snapshot import Host
from nvlink_sched.model.windows import Stage, Window
from nvlink_sched.operations.maintenance import windows
from nvlink_sched.reports import windows as report


def _names(label: str) -> Any:
    hint = _("Separate them with commas or spaces.")
    return forms.CharField(label=label, required=False, help_text=hint, widget=modals.TextInput)


def _announce(request: Any) -> None:
    windows.announce(session.cloud(request), snapshots.current(request))


class Form(modals.Form):
    name = forms.CharField(label=_("Name"), widget=modals.TextInput)
    hosts = _names(_("Hosts"))
    cliques = _names(_("Cliques"))
    all_hosts = forms.BooleanField(label=_("Every GPU host"), required=False)
    start = modals.StartField()
    hours = modals.hours(_("Hours"))
    at_a_time = forms.IntegerField(
        label=_("Hosts at a Time"),
        required=False,
        min_value=1,
        max_value=100_000,
        help_text=_("For a rolling window, in which each host has the hours from its turn."),
    )
    image = forms.ChoiceField(label=_("Verify Each Host With"), required=False)
    moves_servers = forms.BooleanField(label=_("Cold-migrate other servers"), required=False)
    over_servers = forms.BooleanField(label=_("Go on though it hits servers"), required=False)
    over_reservations = forms.BooleanField(
        label=_("Go on though it overlaps reservations"), required=False
    )

    def prepare(self, request: Any) -> None:
        usable = images.get_available_images(request, request.user.project_id)
        self.fields["image"].choices = [("", _("None")), *((i.id, i.name or i.id) for i in usable)]

    def carry_out(self, request: Any, data: Mapping[str, Any]) -> str:
        snapshot = snapshots.current(request)
        names, cliques = (data[key].replace(",", " ").split() for key in ("hosts", "cliques"))
        hosts = windows.chosen_hosts(snapshot, names, cliques)
        hosts = list(snapshot.gpu_hosts) if data["all_hosts"] else hosts
        if not hosts:
            raise exceptions.Error(_("Name its hosts or cliques, or choose every GPU host."))
        start = int(data["start"].timestamp())
        window = Window(
            name=data["name"],
            start=start,
            end=start + math.ceil(data["hours"] * modals.HOUR_S),
            at_a_time=data["at_a_time"] or 0,
            moves_servers=data["moves_servers"],
            image=data["image"],
        )
        windows.check_new(snapshot, hosts, window, time.time())
        hits = list(report.hits(snapshot, hosts, window))
        if not data["over_reservations"] and (why := windows.why_not_clear(snapshot, hits)):
            raise exceptions.DoesNotFit(_("%s Choose another time, or tick the box below.") % why)
        if not data["over_servers"]:
            _check_no_server_is_hit(hits)
        windows.create(session.cloud(request), hosts, window)
        _announce(request)
        if not session.has_queue(request):
            self.warning = _("Without a queue, only 'nvlink-sched maintenance run' carries it out.")
        return str(_("Made the window %s.") % window.name)


def _check_no_server_is_hit(hits: Sequence[report.Hit]) -> None:
    by_effect: dict[str, list[str]] = {}
    for hit in hits:
        if hit.kind == "server" and hit.effect != report.ENDS_IN_TIME:
            by_effect.setdefault(hit.effect, []).append(f"{hit.name} ({hit.project})")
    if by_effect:
        said = " ".join(f"{listed(names)}: {effect}." for effect, names in by_effect.items())
        raise exceptions.DoesNotFit(_("It hits servers. %s To go on, tick the box below.") % said)


class Dialog(modals.Dialog):
    form_class = Form
    page_title = submit_label = _("Create Window")
    description = _(
        "Until the start, the hosts get only jobs that end in time. At the start they are "
        "disabled, and jobs get notice and resume later or elsewhere."
    )
    success_url = urls.reverse_lazy("horizon:admin:gpu_fleet:windows")


class Create(tables.LinkAction):
    name = "create"
    verbose_name = _("Create Window")
    url = "horizon:admin:gpu_fleet:new_window"
    classes = ("ajax-modal",)
    icon = "plus"


class _Change(actions.Change):
    """A row's id is the window's name and the host's, with a space between them."""

    def row_name(self, request: Any, row_id: str) -> str:
        return row_id.replace(" ", ", ", 1)

    def members(self, request: Any, row_id: str) -> list[tuple[Host, Window]]:
        name, _, host = row_id.partition(" ")
        return windows.find(snapshots.current(request), name, [host])

    def act(self, request: Any, host: Host, window: Window) -> bool:
        return windows.remove(session.cloud(request), host, window)

    def change(self, request: Any, row_id: str) -> None:
        members = self.members(request, row_id)
        if missed := [host.name for host, own in members if not self.act(request, host, own)]:
            said = _("The window has just moved on for %s. Try again.")
            raise exceptions.DoesNotFit(said % listed(missed))

    def after_changes(self, request: Any) -> None:
        _announce(request)


class Finish(_Change):
    name = "finish"
    present = ngettext_lazy("Work Is Done", "Work Is Done")
    past = ngettext_lazy("Returning", "Returning")

    def allowed(self, request: Any, row: Any) -> bool:
        return row.stage in (Stage.READY.value, Stage.FAILED.value)

    def act(self, request: Any, host: Host, window: Window) -> bool:
        if why := windows.why_not_done(host, window):
            raise exceptions.DoesNotFit(why)
        return windows.finish(session.cloud(request), host, window)


class TakeOut(_Change):
    name = "take_out"
    action_type = "danger"
    help_text = _("The host returns at once and unverified, whatever its stage.")
    present = ngettext_lazy("Take Host Out", "Take Hosts Out")
    past = ngettext_lazy("Taken Out", "Taken Out")


class CallOff(_Change):
    name = "call_off"
    action_type = "danger"
    help_text = _("All the window's hosts return at once and unverified, whatever their stage.")
    present = ngettext_lazy("Call Window Off", "Call Windows Off")
    past = ngettext_lazy("Called Off", "Called Off")

    def row_name(self, request: Any, row_id: str) -> str:
        return row_id.partition(" ")[0]

    def members(self, request: Any, row_id: str) -> list[tuple[Host, Window]]:
        return windows.find(snapshots.current(request), self.row_name(request, row_id), [])


class Table(pages.Table):
    searched = ("name", "host", "stage")

    name = tables.WrappingColumn("name", verbose_name=_("Window"))
    host = tables.WrappingColumn("host", verbose_name=_("Host"))
    stage = tables.Column("stage", verbose_name=_("Stage"))
    start = pages.time_column("start", _("Start"))
    end = pages.time_column("end", _("End"))
    servers = tables.WrappingColumn(
        lambda row: "; ".join(row.servers) or None, verbose_name=_("Servers")
    )
    failure = tables.WrappingColumn("failure", verbose_name=_("Failure"))

    class Meta:
        name = "gpu_windows"
        verbose_name = _("Maintenance")
        table_actions = (Create,)
        row_actions = (Finish, TakeOut, CallOff)
        multi_select = False
