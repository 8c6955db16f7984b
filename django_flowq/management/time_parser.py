"""Parses the durations and timestamps that the subcommands accept. Ambiguous input is rejected."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta

from django.utils import dateparse, timezone

from django_flowq import validators
from django_flowq.db import clock
from django_flowq.exceptions import InvalidOption

_SECONDS_BY_UNIT = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3_600: "h hr hrs hour hours",
        86_400: "d day days",
        604_800: "w wk week weeks",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"\d{1,12}(?:\.\d+)?|\.\d+"
_AMOUNT = re.compile(rf"({_NUMBER}) ?([a-z]+),? ?(?:and )?")
_DAYS_FROM_TODAY = {"yesterday": -1, "today": 0, "tomorrow": 1}
_DATE_FORMATS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_TIME_FORMATS = ("%H:%M", "%H:%M:%S", "%I:%M%p", "%I:%M:%S%p", "%I%p")
_DATE_AND_TIME = re.compile(
    r"(?P<date>.+?)(?:,? (?:at )?(?P<time>\d\d?(?::\d\d){1,2}(?: ?[ap]m)?|\d\d? ?[ap]m))?"
    r"(?: (?P<zone>[a-z]{1,5}|[+-]\d\d:?(?:\d\d)?))?"
)
_OFFSET_FORMAT = "%Y-%m-%d %H:%M:%S %z"


def parse_duration(option: str, text: str, *, bare_seconds: bool = True) -> float:
    """Return the seconds in "90", "1h30m", "2 days", "01:30:00" or "PT90S"."""
    if (seconds := _try_parse_duration(option, text, bare_seconds)) is None:
        raise InvalidOption(option, f"cannot read {text!r:.80} as a duration. Write it as 90s, 1h30m or 7d.")
    return seconds


def parse_timestamp(option: str, text: str, *, is_future: bool = False) -> datetime:
    """Return a UTC timestamp. A plain duration is relative to now: in the past unless `is_future`."""
    normalized = " ".join(text.split())
    if normalized.lower() == "now":
        return clock.now()
    relative = re.fullmatch(r"(in |\+)?(.*?)(?(1)|( ago)?)", normalized, re.IGNORECASE)
    if (
        relative
        and (seconds := _try_parse_duration(option, relative[2], False, clock_form=False)) is not None
    ):
        forward = not relative[3] and (is_future or bool(relative[1]))
        return clock.now() + timedelta(seconds=seconds if forward else -seconds)
    if exact := _try_parse_iso(normalized):
        return _localize(option, exact, None)
    parts = _DATE_AND_TIME.fullmatch(normalized.lower())
    day = parts and _try_parse_date(option, parts["date"])
    time_of_day = parts and (_try_parse_time(parts["time"]) if parts["time"] else time())
    if not parts or not day or time_of_day is None:
        raise InvalidOption(
            option,
            f"cannot read {text!r:.80} as a time. Write it as 2027-01-31 14:00, today 14:00, or 2h.",
        )
    return _localize(option, datetime.combine(day, time_of_day), parts["zone"])


def _try_parse_duration(option: str, text: str, bare_seconds: bool, clock_form: bool = True) -> float | None:
    normalized = " ".join(text.split())
    if re.fullmatch(_NUMBER, normalized):
        if float(normalized) and not bare_seconds:
            raise InvalidOption(
                option, f"{normalized} needs a unit, as in {normalized}s, {normalized}h or {normalized}d."
            )
        return validators.validate_seconds(option, float(normalized))
    if re.match(r"[\d.]+ ?M(?![a-zA-Z])", normalized):
        raise InvalidOption(
            option, f"{normalized} could be minutes or months. Write min, or a number of days."
        )
    amounts = _AMOUNT.findall(normalized.lower())
    if (
        amounts
        and not _AMOUNT.sub("", normalized.lower())
        and all(unit in _SECONDS_BY_UNIT for _, unit in amounts)
    ):
        return validators.validate_seconds(
            option, sum(float(number) * _SECONDS_BY_UNIT[unit] for number, unit in amounts)
        )
    if re.fullmatch(r"P.*\d.*", normalized.upper()) or (clock_form and normalized.count(":") == 2):
        with suppress(OverflowError):
            parsed = dateparse.parse_duration(normalized.upper() if normalized[0] in "pP" else normalized)
            return None if parsed is None else validators.validate_seconds(option, parsed)
    return None


def _try_parse_iso(text: str) -> datetime | None:
    # Python accepts any separator between date and time, so it would read a date's offset as the hour.
    if re.match(r"\d{4}-\d\d-\d\d[+-]", text):
        return None
    try:
        return dateparse.parse_datetime(text.upper())
    except ValueError:
        return None


def _try_parse_date(option: str, text: str) -> date | None:
    if text in _DAYS_FROM_TODAY:
        today = clock.now().astimezone(timezone.get_default_timezone()).date()
        return today + timedelta(days=_DAYS_FROM_TODAY[text])
    words = " ".join(re.sub(r"(?<=\d)(st|nd|rd|th)\b|[-/.,]", " ", text).split())
    candidates = sorted({candidate.date() for candidate in _parse_with_formats(words, _DATE_FORMATS)})
    if len(candidates) > 1:
        raise InvalidOption(
            option, f"{text} could be {candidates[0]} or {candidates[1]}. Write one of those."
        )
    return candidates[0] if candidates else None


def _try_parse_time(text: str) -> time | None:
    return next(
        (candidate.time() for candidate in _parse_with_formats(text.replace(" ", ""), _TIME_FORMATS)), None
    )


def _parse_with_formats(text: str, formats: tuple[str, ...]) -> list[datetime]:
    candidates = []
    for date_format in formats:
        with suppress(ValueError):
            candidates.append(datetime.strptime(text, date_format))
    return candidates


def _localize(option: str, timestamp: datetime, zone: str | None) -> datetime:
    """Convert `timestamp` to UTC. Without an offset or a `zone`, it is in TIME_ZONE."""
    if zone in ("z", "utc", "gmt"):
        zone = "+00"
    if timestamp.tzinfo is None:
        local = timestamp.replace(tzinfo=timezone.get_default_timezone())
        candidates = [local, local.replace(fold=1)]
        if zone:
            candidates = [candidate for candidate in candidates if (candidate.tzname() or "").lower() == zone]
            candidates = candidates or _parse_with_formats(
                f"{timestamp:%Y-%m-%d %H:%M:%S} {zone.replace(':', ''):0<5}", (_OFFSET_FORMAT,)
            )
        if not candidates:
            raise InvalidOption(option, f"unknown time zone {zone!r}. Write an offset such as +01:00.")
        if candidates[0].utcoffset() != candidates[-1].utcoffset():
            raise InvalidOption(
                option, f"the clocks change around {timestamp}. Add an offset, as in {local.isoformat()}."
            )
        timestamp = candidates[0]
    validators.validate_datetime_or_delay(option, timestamp)
    return validators.to_utc(timestamp)
