"""List the projects' shares, and change them."""

from __future__ import annotations

from typing import Any, Mapping

from django import urls
from django.utils.translation import gettext_lazy as _
from horizon import forms, tables

from nvlink_sched.cloud import read_nova
from nvlink_sched.cloud.calls import Calls
from nvlink_sched.dashboard import modals, pages, session
from nvlink_sched.fleet import selectors
from nvlink_sched.operations import offers
from nvlink_sched.queue import schema

_GRANTS = {"guaranteed": _("Guaranteed: %s"), "booking_allowance": _("Booking Allowance: %s")}


def _gpus(label: str, **options: Any) -> Any:
    return forms.IntegerField(label=label, min_value=0, max_value=10**6, required=False, **options)


def _models(request: Any) -> dict[str, bool]:
    """For each model that has a flavor, whether it is a slice."""
    flavors = selectors.gpu_flavors(offers.flavors(session.cloud(request), of_all_projects=True))
    return {each.model: each.is_slice for each in flavors}


class Form(modals.Form):
    """For a row's project, or for one that is chosen here. An empty field changes nothing."""

    project_id = forms.ChoiceField(label=_("Project"))
    weight = forms.FloatField(label=_("Weight"), min_value=0.001, max_value=10**6, required=False)

    def prepare(self, request: Any) -> None:
        names = read_nova.projects(Calls(session.cloud(request)))
        share = None
        if key := self.initial.get("project_id"):
            self.subject = names.get(key, key)
            del self.fields["project_id"]
            share = next((s for s in session.queue(request).shares() if s.project_id == key), None)
            self.initial["weight"] = share and share.weight
        else:
            by_name = sorted(names.items(), key=lambda each: each[1])
            self.fields["project_id"].choices = [("", _("Select a project")), *by_name]
        self._models = _models(request)
        for model, is_slice in self._models.items():
            for grant, label in _GRANTS.items():
                if not (is_slice and grant == "guaranteed"):
                    now = share and getattr(share, grant).get(model, 0)
                    self.fields[f"{grant}_{model}"] = _gpus(label % model, initial=now)

    def carry_out(self, request: Any, data: Mapping[str, Any]) -> str:
        change = schema.ShareChange(data["weight"])
        for model in self._models:
            for grant in _GRANTS:
                if (gpus := data.get(f"{grant}_{model}")) is not None:
                    getattr(change, grant)[model] = gpus
        project_id = self.initial.get("project_id") or data["project_id"]
        session.queue(request).set_share(project_id, change)
        return str(_("The share is changed, from the queue's next decision on."))


class Dialog(modals.Dialog):
    form_class = Form
    page_title = submit_label = _("Set Share")
    description = _(
        "An empty field changes nothing, and 0 takes a guarantee or an allowance away. No running "
        "job or booking is ended."
    )
    success_url = urls.reverse_lazy("horizon:admin:gpu_fleet:shares")


class CapForm(modals.Form):
    user = forms.CharField(label=_("User"), help_text=_("Name or id."), widget=modals.TextInput)
    model = forms.ChoiceField(label=_("Model"))
    gpus = _gpus(_("GPUs"), help_text=_("Leave it empty to lift the cap."))

    def prepare(self, request: Any) -> None:
        key = self.initial["project_id"]
        self.subject = read_nova.projects(Calls(session.cloud(request))).get(key, key)
        self.fields["model"].choices = [(model, model) for model in _models(request)]

    def carry_out(self, request: Any, data: Mapping[str, Any]) -> str:
        gpus = data["gpus"]
        user_id = read_nova.user_id(session.cloud(request), data["user"], gpus is not None)
        change = schema.ShareChange(user_caps={user_id: {data["model"]: gpus}})
        session.queue(request).set_share(self.initial["project_id"], change)
        return str(_("The cap of %s is changed.") % data["user"])


class CapDialog(Dialog):
    form_class = CapForm
    page_title = submit_label = _("Cap a User")
    description = _("The user's jobs in this project get at most so many GPUs at once.")


class Add(tables.LinkAction):
    name = "add"
    verbose_name = _("Set Share")
    url = "horizon:admin:gpu_fleet:new_share"
    classes = ("ajax-modal",)

    def allowed(self, request: Any, row: Any) -> bool:
        return bool(session.rights(request))


class Edit(Add):
    name = "edit"
    verbose_name = _("Edit")
    url = "horizon:admin:gpu_fleet:share"


class Cap(Add):
    name = "cap"
    verbose_name = _("Cap a User")
    url = "horizon:admin:gpu_fleet:cap"


def _by_model(gpus: Mapping[str, int]) -> str | None:
    return ", ".join(f"{count} {model}" for model, count in sorted(gpus.items()) if count) or None


def _caps(share: Any) -> str | None:
    said = (
        f"{share.users.get(key, key)}: {count} {model}"
        for key, own in share.user_caps.items()
        for model, count in own.items()
    )
    return ", ".join(said) or None


class Table(pages.Table):
    searched = ("project",)

    project = tables.WrappingColumn("project", verbose_name=_("Project"))
    weight = tables.Column("weight", verbose_name=_("Weight"), filters=("{:g}".format,))
    in_use = tables.Column("in_use", verbose_name=_("In Use"), filters=(_by_model,))
    guaranteed = tables.Column("guaranteed", verbose_name=_("Guaranteed"), filters=(_by_model,))
    allowance = tables.Column(
        "booking_allowance", verbose_name=_("Booking Allowance"), filters=(_by_model,)
    )
    booked = tables.Column("booked", verbose_name=_("Booked"), filters=(_by_model,))
    caps = tables.WrappingColumn(_caps, verbose_name=_("Users' Caps"))

    class Meta:
        name = "gpu_shares"
        verbose_name = _("Shares")
        table_actions = (Add,)
        row_actions = (Edit, Cap)
        multi_select = False
