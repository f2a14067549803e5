"""Cordon a GPU, and put it back in service."""

from __future__ import annotations

from typing import Any, Mapping

from django import urls
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy
from horizon import forms, tables

from nvlink_sched.cloud import cordons
from nvlink_sched.dashboard import pages, session
from nvlink_sched.dashboard.admin import snapshots
from nvlink_sched.fleet import fleet
from nvlink_sched.operations.maintenance import cordon


def gpu_row_id(number: int, address: str | None) -> str:
    """The number tells a GPU's slices apart. Actions go by the address, which does not shift."""
    return f"{number}-{address}"


def _address_in(row_id: str) -> str:
    return row_id.partition("-")[2]


def _change(
    request: Any, host_id: str, address: str, cordons_it: bool, reason: str
) -> cordon.CordonStep:
    snapshot = snapshots.current(request)
    host = fleet.find_host(snapshot, host_id, snapshot.hosts)
    (step,) = cordon.plan(snapshot, host, [address], cordons_it, reason=reason)
    # Write even if the snapshot shows nothing to change, since the snapshot may be out of date.
    cordons.write(session.cloud(request), host.id, [step.address], cordons_it, reason)
    return step


class Form(pages.Form):
    reason = forms.CharField(label=_("Reason"), widget=pages.TextInput)

    def prepare(self, request: Any) -> None:
        self.subject = self.initial["address"]

    def carry_out(self, request: Any, data: Mapping[str, Any]) -> str:
        step = _change(
            request, self.initial["host_id"], self.initial["address"], True, data["reason"]
        )
        if step.server:
            said = _("Cordoned %(address)s. %(server)s keeps it until it is deleted or moved.")
        else:
            said = _("Cordoned %(address)s.")
        return str(said % step._asdict())


class Dialog(pages.Dialog):
    form_class = Form
    page_title = _("Cordon GPU")
    submit_label = _("Cordon")
    description = _(
        "No new server gets this GPU, or a set that holds it. A server that has it keeps it."
    )

    def get_success_url(self) -> Any:
        return urls.reverse("horizon:admin:gpu_fleet:host", args=[self.kwargs["host_id"]])

    get_cancel_url = get_success_url


class Cordon(tables.LinkAction):
    name = "cordon"
    verbose_name = _("Cordon")
    classes = ("ajax-modal",)

    def allowed(self, request: Any, gpu: Any) -> bool:
        return bool(gpu.address and not gpu.cordoned)

    def get_link_url(self, gpu: Any) -> Any:
        place = [self.table.kwargs["host_id"], gpu.address]
        return urls.reverse("horizon:admin:gpu_fleet:cordon", args=place)


class Uncordon(pages.Change):
    name = "uncordon"

    @staticmethod
    def action_present(count: int) -> Any:
        return ngettext_lazy("Uncordon", "Uncordon", count)

    @staticmethod
    def action_past(count: int) -> Any:
        return ngettext_lazy("Uncordoned", "Uncordoned", count)

    def allowed(self, request: Any, gpu: Any) -> bool:
        return bool(gpu.cordoned)

    def row_name(self, request: Any, row_id: str) -> str:
        return _address_in(row_id)

    def change(self, request: Any, row_id: str) -> None:
        _change(request, self.table.kwargs["host_id"], _address_in(row_id), False, "")
