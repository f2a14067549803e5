"""The forms of both panels, their dialogs, and the fields that they share."""

from __future__ import annotations

import html
from typing import Any, Mapping

from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy as _
from horizon import forms, messages

from nvlink_sched.dashboard import session, times
from nvlink_sched.queue import schema

HOUR_S = 3600


class Form(forms.SelfHandlingForm):
    """A form that stays open with the reason if the cloud refuses. ``initial`` has URL parts."""

    subject = ""
    """The name of what the form acts on."""
    warning = ""
    """Set by ``carry_out``, where the user gets less than was asked for."""

    def __init__(self, request: Any, *args: Any, **options: Any) -> None:
        super().__init__(request, *args, **options)
        self.notes: list[str] = []
        with session.reporting(request, self.notes.append):
            self.prepare(request)

    def prepare(self, request: Any) -> None:
        """Set the subject and the fields' choices."""

    def carry_out(self, request: Any, data: Mapping[str, Any]) -> str:
        """Make the change, and say what was done."""
        raise NotImplementedError

    def handle(self, request: Any, data: Mapping[str, Any]) -> bool:
        if self.notes:  # The form could not be prepared.
            self.api_error(self.notes[0])
            return False
        with session.reporting(request, self.api_error):
            done = self.carry_out(request, data)
            if self.warning:
                messages.warning(request, f"{done} {self.warning}")
            else:
                messages.success(request, done)
            return True
        return False


class Dialog(times.UserTimeZoneMixin, forms.ModalFormView):
    template_name = "nvlink/dialog.html"
    form_id = "nvlink_form"
    description = ""

    def get_initial(self) -> dict[str, str]:
        return dict(self.kwargs)

    def get_context_data(self, **given: Any) -> dict[str, Any]:
        return {
            **super().get_context_data(**given),
            "modal_header": self.page_title,
            "submit_url": self.request.get_full_path(),
            "description": self.description,
        }


class _VerbatimMixin:
    """Keeps ``{$`` and ``$}`` in a value.

    Horizon's escaping replaces them, so that AngularJS does not evaluate what is between them. A
    script in a refused form would come back changed. Here AngularJS is told to skip the field.
    """

    def format_value(self, value: Any) -> Any:
        text = super().format_value(value)  # type: ignore[misc]
        return text and verbatim(text)

    def render(self, *args: Any, **options: Any) -> Any:
        field = super().render(*args, **options)  # type: ignore[misc]
        return format_html("<div ng-non-bindable>{}</div>", field)


class TextInput(_VerbatimMixin, forms.TextInput):
    pass


class Textarea(_VerbatimMixin, forms.Textarea):
    pass


def verbatim(text: str) -> Any:
    """Escape text for an element that has ``ng-non-bindable``. See ``_VerbatimMixin``."""
    return mark_safe(html.escape(text))


def hours(label: str, **options: Any) -> Any:
    most = schema.LONGEST_S // HOUR_S
    return forms.FloatField(label=label, min_value=0.01, max_value=most, **options)


class StartField(forms.DateTimeField):
    """A time in the user's zone, which the label names. Empty means now."""

    def __init__(self) -> None:
        widget = forms.DateTimeInput({"type": "datetime-local"})
        super().__init__(required=False, help_text=_("Leave it empty to start now."), widget=widget)

    def get_bound_field(self, form: Any, field_name: str) -> Any:
        self.label = _("Start (%s)") % timezone.get_current_timezone_name()
        return super().get_bound_field(form, field_name)

    def clean(self, value: Any) -> Any:
        return super().clean(value) or timezone.now()
