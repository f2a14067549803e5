"""Text fields that show again exactly what the user typed."""

from __future__ import annotations

import html
from typing import Any

from django import forms
from django.utils.html import format_html
from django.utils.safestring import mark_safe


class _VerbatimMixin:
    """Keeps ``{$`` and ``$}`` in a value.

    Horizon's escaping replaces them, so that AngularJS does not evaluate what is between them. A
    script in a refused form would come back changed. Here AngularJS is told to skip the field.
    """

    def format_value(self, value: Any) -> Any:
        text = super().format_value(value)  # type: ignore[misc]
        return text and mark_safe(html.escape(text))

    def render(self, *args: Any, **options: Any) -> Any:
        field = super().render(*args, **options)  # type: ignore[misc]
        return format_html("<div ng-non-bindable>{}</div>", field)


class TextInput(_VerbatimMixin, forms.TextInput):
    pass


class Textarea(_VerbatimMixin, forms.Textarea):
    pass
