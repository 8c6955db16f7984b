"""Validates cron expressions and time zones for `save`, and computes occurrences for `recurrence`."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from django_flowq import validators
from django_flowq.exceptions import InvalidOption, suggest_name

_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_LONG_NAMES = re.compile(
    r"\b(january|february|march|april|june|july|august|september|october|november|december"
    r"|(?:mon|tues|wednes|thurs|fri|satur|sun)day)\b"
)
# Sunday is both 0 and 7, and only 7 can end a range such as sat-sun.
_RANGE_TO_SUNDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|[1-6])-(?:sun|0)\b")
_RANGE = re.compile(r"(\w+)-(\w+)")
_STEP_OVER_FIELD = re.compile(r"(?:\*|[0-9]+)/([0-9]+)")
# A day of week from 1 to 7, but not the number in a step (*/2) or an ordinal (mon#2).
_WEEKDAY_NUMBER = re.compile(r"(?<![/#0-9])[1-7]")
# Before the day of week, it requires the day of month to match too. Cron requires either.
_BOTH_DAYS = "&"
_REFERENCE_TIME = datetime(2000, 1, 1, tzinfo=UTC)


class _Field(NamedTuple):
    name: str
    minimum: int
    maximum: int
    # The names of its values, starting at `minimum`.
    symbols: tuple[str, ...] = ()

    def parse_value(self, text: str) -> int | None:
        if text in self.symbols:
            return self.minimum + self.symbols.index(text)
        return int(text) if text.isdecimal() and self.minimum <= int(text) <= self.maximum else None

    def format_value(self, value: int, example: str) -> str:
        """`value` as a name if `example` is one, and otherwise as a number."""
        return self.symbols[value - self.minimum] if example in self.symbols else str(value)


_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_FIELDS = (
    _Field("second", 0, 59),
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day-of-month", 1, 31),
    _Field("month", 1, 12, _MONTHS),
    _Field("day-of-week", 0, 6, ("sun", "mon", "tue", "wed", "thu", "fri", "sat")),
)


def validate_cron(option: str, value: Any) -> str:
    """Return the expression with whitespace collapsed, if it is valid, unambiguous and matches a date."""
    text = validators.validate_name(option, " ".join(value.split()) if isinstance(value, str) else value)
    try:
        # Only new input is checked for ambiguity, so that stored schedules keep firing.
        _check_dialect(_split_fields(text))
        for field, field_text in zip(_FIELDS, _normalize_fields(text), strict=True):
            _check_step(field, field_text)
            _check_ranges(field, field_text)
        if next(iterate_occurrences(text, "UTC", _REFERENCE_TIME), None) is None:
            raise CronSimError("No date matches it, so it would never fire")
    except CronSimError as error:
        raise InvalidOption(option, f"cannot use {text!r}. {error}.") from None
    return text


def validate_timezone(option: str, value: Any) -> str:
    """Return the zone's canonical name in the time zone database."""
    name = validators.validate_name(
        option, str(value) if isinstance(value, ZoneInfo) or value is UTC else value
    )
    if (zone_name := _get_zones().get(name.lower().replace(" ", "_"))) is None:
        city_matches = [zone for key, zone in _get_zones().items() if key.endswith(f"/{name.lower()}")]
        suggestion = (
            f"Did you mean {city_matches[0]!r}?"
            if city_matches
            else suggest_name(name, _get_zones().values())
        )
        suggestion = (
            suggestion if suggestion.endswith("?") else "Use a name such as 'Europe/Berlin' or 'UTC'."
        )
        raise InvalidOption(option, f"there is no time zone {name!r}. {suggestion}")
    return zone_name


def iterate_occurrences(expression: str, zone: str, after: datetime) -> Iterator[datetime]:
    """Yield every occurrence later than `after`, in order, in UTC."""
    second, *rest = _normalize_fields(expression)
    # cronsim runs a fixed time once across a clock change only for five fields, so seconds are added here.
    offsets = [timedelta(seconds=value) for value in _parse_seconds(second)]
    start = (after - offsets[-1]).astimezone(UTC if zone == "UTC" else ZoneInfo(zone))
    minutes = CronSim(" ".join(rest).replace(f" {_BOTH_DAYS}", " "), start)
    minutes.day_and |= rest[-1].startswith(_BOTH_DAYS)
    for minute in minutes:
        minute_start = minute.astimezone(UTC)
        for offset in offsets:
            # cronsim repeats an instant when it starts in a repeated hour or moves times out of a gap.
            if minute_start + offset > after:
                after = minute_start + offset
                yield after


def describe_cron(expression: str) -> str:
    second, *rest = _normalize_fields(expression)
    if rest[-1].startswith(_BOTH_DAYS):
        weekdays = describe_cron(f"* * * * {rest[-1].removeprefix(_BOTH_DAYS)}").removeprefix("Every minute ")
        return f"{describe_cron(' '.join([second, *rest[:-1], '*']))}, but only {weekdays}"
    return CronSim(" ".join(rest if second == "0" else [second, *rest]), _REFERENCE_TIME).explain()


def _parse_seconds(field: str) -> list[int]:
    return [0] if field == "0" else sorted(CronSim(f"{field} * * * * *", _REFERENCE_TIME).seconds)


def _check_dialect(fields: list[str]) -> None:
    """Reject the AWS and Quartz spellings, marked by `?`, that would have another meaning here."""
    if len(fields) == 6 and "?" in (fields[2], fields[4]):
        raise CronSimError(
            "It is ambiguous: AWS reads six fields as minute to year, but here the first of six is the "
            "second. Write five fields (minute, hour, day of month, month, day of week), with days of "
            "the week by name"
        )
    if "?" not in fields:
        return
    *time_fields, day, month, weekday = fields[:6]
    if "?" in (*time_fields, month):
        raise CronSimError("It is ambiguous: ? is valid only as the day of month or the day of week. Write *")
    if len(fields) > 5 and day == "?" and "0" not in weekday and _WEEKDAY_NUMBER.search(weekday):
        raise CronSimError(
            f"The day of week {weekday!r} is ambiguous: 1 is Sunday in Quartz and Monday in cron. "
            "Write days by name, or * instead of ? for cron's numbering"
        )


def _check_step(field: _Field, text: str) -> None:
    """Reject a step such as */90 minutes, which would match once an hour."""
    value_count = field.maximum - field.minimum + 1
    if (step := _STEP_OVER_FIELD.fullmatch(text)) and int(step[1]) > value_count:
        raise CronSimError(
            f"The {field.name} step {text!r} exceeds the field's {value_count} values, so it would match "
            "only the first. For a longer interval, use every="
        )


def _check_ranges(field: _Field, text: str) -> None:
    for first, last in _RANGE.findall(text):
        start, end = field.parse_value(first), field.parse_value(last)
        if start is not None and end is not None and start > end:
            maximum, minimum = (
                field.format_value(field.maximum, first),
                field.format_value(field.minimum, last),
            )
            raise CronSimError(
                f"The {field.name} range '{first}-{last}' ends before it starts. "
                f"Write it as two ranges: '{first}-{maximum},{minimum}-{last}'"
            )


def _split_fields(expression: str) -> list[str]:
    text = expression.lower()
    if text.startswith("@") and text not in _MACROS:
        raise CronSimError(f"The names are {', '.join(_MACROS)}")
    text = _LONG_NAMES.sub(lambda name: name[0][:3], _MACROS.get(text, text))
    fields = text.replace(" ,", ",").replace(", ", ",").split()
    if not 5 <= len(fields) <= 7:
        raise CronSimError(
            "It needs five fields (minute, hour, day of month, month, day of week), "
            f"or six with seconds first, and has {len(fields)}"
        )
    return fields


def _normalize_fields(expression: str) -> list[str]:
    fields = ["*" if field == "?" else field for field in _split_fields(expression)]
    if len(fields) == 7 and fields.pop() != "*":
        raise CronSimError("The seventh field, the year, can only be *")
    fields[-1] = _RANGE_TO_SUNDAY.sub(r"\1-7", fields[-1])
    return fields if len(fields) == 6 else ["0", *fields]


@cache
def _get_zones() -> dict[str, str]:
    # "localtime" would mean something else on each host.
    return {name.lower(): name for name in sorted({*available_timezones(), "UTC"} - {"localtime"})}
