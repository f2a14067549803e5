"""Cordon a GPU, change a cordon's reason, and put the GPU back in service."""

from __future__ import annotations

from typing import Any, Mapping

from django import urls
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy
from horizon import forms, tables

from nvlink_sched import exceptions
from nvlink_sched.cloud import cordons
from nvlink_sched.dashboard import actions, modals, session
from nvlink_sched.dashboard.admin import snapshots
from nvlink_sched.operations.maintenance import cordon


def row_id(number: int, host_id: str, address: str | None) -> str:
    """The number tells a GPU's slices apart. Actions go by the address, which does not shift."""
    return f"{number}/{host_id}/{address}"


def _place(row: str) -> tuple[str, str]:
    host_id, _, address = row.partition("/")[2].partition("/")
    return host_id, address


class Form(modals.Form):
    reason = forms.CharField(label=_("Reason"), widget=modals.TextInput)
    replaces = forms.CharField(required=False, widget=forms.HiddenInput)
    """Tells the cordon that the GPU had when the dialog was opened."""

    def prepare(self, request: Any) -> None:
        self._snapshot, self._host = snapshots.with_host(request, self.initial["host_id"])
        self.subject = f"{self._host.name}, {self.initial['address']}"
        self._note = self._host.cordon_notes.get(self.initial["address"])
        if self._note:
            self.initial.update(reason=self._note.reason, replaces=self._note.trait)

    def carry_out(self, request: Any, data: Mapping[str, Any]) -> str:
        if self._note and self._note.trait != data["replaces"]:
            said = _(
                "Someone has cordoned it meanwhile (%s). Open the dialog again to change that."
            )
            raise exceptions.DoesNotFit(said % self._note.reason)
        reason, address = data["reason"], self.initial["address"]
        (step,) = cordon.plan(self._snapshot, self._host, [address], True, reason=reason)
        cordons.write(session.cloud(request), self._host.id, [step.address], True, reason)
        if step.server:
            said = _("Cordoned %(address)s. %(server)s keeps it until it is deleted or moved.")
        else:
            said = _("Cordoned %(address)s.")
        return str(said % step._asdict())


class Dialog(modals.Dialog):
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
        return urls.reverse("horizon:admin:gpu_fleet:cordon", args=_place(gpu.id))


class ChangeReason(Cordon):
    name = "reason"
    verbose_name = _("Change Reason")

    def allowed(self, request: Any, gpu: Any) -> bool:
        return bool(gpu.cordoned)


class Uncordon(actions.Change):
    name = "uncordon"
    present = ngettext_lazy("Uncordon", "Uncordon")
    past = ngettext_lazy("Uncordoned", "Uncordoned")

    def allowed(self, request: Any, gpu: Any) -> bool:
        return bool(gpu.cordoned)

    def row_name(self, request: Any, row_id: str) -> str:
        return _place(row_id)[1]

    def change(self, request: Any, row_id: str) -> None:
        host_id, address = _place(row_id)
        snapshot, host = snapshots.with_host(request, host_id)
        (step,) = cordon.plan(snapshot, host, [address], False, absent=True)
        cordons.write(session.cloud(request), host.id, [step.address], False)
        snapshots.with_host(request, host_id)  # The other tabs then show the change too.
