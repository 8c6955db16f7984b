"""Formatters for times, numbers and statuses, used by the admin's templates and model admins."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from django import template
from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString

from django_flowq.db import clock
from django_flowq.validators import to_utc

register = template.Library()

_EMPTY_VALUE = "\N{EN DASH}"
_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1))
_STATES_BY_VARIANT = {
    "success": "completed active closed",
    "info": "running",
    "warning": "retrying paused half_open waiting stopping partially_failed rolling_back rolled_back",
    "failure": "failed timed_out lost handler_missing open stalled rollback_failed",
}
_VARIANTS = {state: variant for variant, states in _STATES_BY_VARIANT.items() for state in states.split()}


@register.filter
def format_number(value: float | None) -> str:
    return _EMPTY_VALUE if value is None else f"{value:,.0f}"


@register.filter
def format_duration(value: float | timedelta | None) -> str:
    """Format a duration with at most two units: "40 ms", "2.5 s", "3 min 20 s"."""
    if value is None:
        return _EMPTY_VALUE
    seconds = max(0.0, value.total_seconds() if isinstance(value, timedelta) else value)
    if 0 < seconds < 0.9995:
        return f"{max(1, seconds * 1000):.0f} ms"
    if seconds < 10:
        return f"{round(seconds, 1):g} s"
    remaining_seconds = round(seconds)
    parts: list[tuple[int, str]] = []
    for unit, size in _UNITS:
        if remaining_seconds >= size or parts:
            parts.append((remaining_seconds // size, unit))
            remaining_seconds %= size
    return " ".join(f"{amount:,} {unit}" for amount, unit in parts[:2] if amount)


@register.filter
def format_local_time(value: datetime, pattern: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    return timezone.localtime(to_utc(value)).strftime(pattern)


@register.filter
def format_in_zone(value: datetime, zone: str) -> str:
    """Format `value` in the time zone `zone`, with the weekday."""
    return to_utc(value).astimezone(ZoneInfo(zone)).strftime("%a %Y-%m-%d %H:%M:%S %Z")


@register.filter
def render_relative_time(value: datetime | None) -> str:
    """Render a <time> element such as "5 min ago" or "in 2 h", with the exact time as its tooltip."""
    if value is None:
        return _EMPTY_VALUE
    seconds = (clock.get_local_time() - to_utc(value)).total_seconds()
    amount = " ".join(format_duration(int(abs(seconds))).split()[:2])
    label = "just now" if abs(seconds) < 1 else f"{amount} ago" if seconds > 0 else f"in {amount}"
    return format_html(
        '<time datetime="{}" title="{}">{}</time>', to_utc(value).isoformat(), format_local_time(value), label
    )


@register.filter
def render_timestamp(value: datetime | None) -> str | None:
    if value is None:
        return None
    return format_html(
        '{} <span class="quiet">({})</span>', format_local_time(value), render_relative_time(value)
    )


@register.filter
def get_status_class(state: str) -> str:
    """Return the CSS class that colors `state`."""
    return f"flowq-{_VARIANTS.get(state, 'neutral')}"


@register.filter
def format_label(state: str) -> str:
    return state.replace("_", " ")


@register.filter
def render_badge(state: str) -> SafeString:
    return format_html('<span class="flowq-badge {}">{}</span>', get_status_class(state), format_label(state))
