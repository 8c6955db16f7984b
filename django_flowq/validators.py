"""Validators for options and settings, called wherever one enters the package.

Each takes the option's name and its value, and returns the normalized value or raises InvalidOption.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from django.utils import timezone

from django_flowq.exceptions import InvalidOption, suggest_name

Validator = Callable[[str, Any], Any]

MAX_DURATION_SECONDS = timedelta(days=36_500).total_seconds()
MAX_NAME_LENGTH = 255
MAX_INTEGER = 2**31 - 1
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


def validate_seconds(option: str, value: Any) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InvalidOption(option, f"expected seconds or a timedelta, got {value!r:.80}.")
    if not 0 <= value <= MAX_DURATION_SECONDS:
        raise InvalidOption(option, "expected a duration from zero to 100 years.")
    return float(value)


def validate_positive_seconds(option: str, value: Any) -> float:
    if not (duration := validate_seconds(option, value)):
        raise InvalidOption(option, "expected a duration above zero.")
    return duration


def validate_integer(option: str, value: Any, minimum: int = -MAX_INTEGER, maximum: int = MAX_INTEGER) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise InvalidOption(option, f"expected an integer, got {value!r:.80}.")
    if not minimum <= value <= maximum:
        raise InvalidOption(option, f"expected a number from {minimum:,} to {maximum:,}.")
    return int(value)


def validate_count(option: str, value: Any) -> int:
    return validate_integer(option, value, minimum=1)


def validate_boolean(option: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InvalidOption(option, f"expected True or False, got {value!r:.80}.")
    return value


def validate_name(option: str, value: Any) -> str:
    if not isinstance(value, str) or not (text := value.strip()):
        raise InvalidOption(option, f"expected a non-empty string, got {value!r:.80}.")
    if len(text) > MAX_NAME_LENGTH:
        raise InvalidOption(option, f"expected at most {MAX_NAME_LENGTH} characters, got {len(text):,}.")
    if _UNPRINTABLE.search(text):
        raise InvalidOption(option, "expected printable text, got a control character.")
    return str.__str__(text)


def validate_names(option: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise InvalidOption(option, f"expected a list of names, got {value!r:.80}.")
    return tuple(validate_name(option, name) for name in value)


def build_choice_validator(*choices: str) -> Validator:
    def validate(option: str, value: Any) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise InvalidOption(option, f"{value!r:.80} is not a choice. {suggest_name(value, choices)}")
        return choice

    return validate


def allow_none(validate: Validator) -> Validator:
    return lambda option, value: None if value is None else validate(option, value)


def to_utc(value: datetime) -> datetime:
    """Convert `value` to UTC. A naive value is in the default time zone, as in Django without USE_TZ."""
    if value.tzinfo is None:
        value = value.replace(tzinfo=timezone.get_default_timezone())
    return value.astimezone(UTC)


def validate_datetime_or_delay(option: str, value: Any) -> datetime | timedelta:
    if not isinstance(value, datetime):
        return timedelta(seconds=validate_seconds(option, value))
    if not 1900 <= value.year <= 9000:
        raise InvalidOption(option, f"expected a year from 1900 to 9000, got {value.year}.")
    return to_utc(value)


def validate_options(
    values: Any, option_validators: Mapping[str, Validator], prefix: str = ""
) -> dict[str, Any]:
    """Validate each entry of the dict `values` with the validator of the same name. Reject unknown names."""
    if not isinstance(values, Mapping):
        raise InvalidOption(prefix.rstrip(".") or "options", f"expected a dict, got {values!r:.80}.")
    for option in values:
        if option not in option_validators:
            raise InvalidOption(
                f"{prefix}{option}", f"unknown option. {suggest_name(option, option_validators)}"
            )
    return {option: option_validators[option](prefix + option, value) for option, value in values.items()}
