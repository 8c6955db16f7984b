"""Job options (those that `using()` can override), their defaults and validators, and Backoff.

Used by the task decorators, `Task.using` and the TASK_DEFAULTS setting.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, TypedDict
from uuid import UUID

from django_flowq import json_codec, validators
from django_flowq.exceptions import InvalidOption

MAX_METADATA_LENGTH = 64 * 1024
MAX_BACKOFF_DELAYS = 100


@dataclass(frozen=True)
class Backoff:
    """The delay between attempts. Create one with `exponential`, `linear`, `fixed` or `from_delays`."""

    strategy: str
    initial: float
    cap: float
    jitter: float
    # If set, `strategy`, `initial` and `cap` only approximate it, for 0.1.2 and the HTTP API.
    delays: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        validators.build_choice_validator("exponential", "linear", "fixed")("strategy", self.strategy)
        if not isinstance(self.jitter, int | float) or not 0 <= self.jitter <= 1:
            raise InvalidOption("jitter", f"expected a fraction from 0 to 1, got {self.jitter!r}.")

    @classmethod
    def exponential(
        cls, initial: float | timedelta = 15, cap: float | timedelta | None = None, jitter: float = 0.25
    ) -> Backoff:
        """Start at `initial` and double the delay on each retry, up to `cap` (default: one hour)."""
        return cls._create("exponential", initial, cap, jitter)

    @classmethod
    def linear(
        cls, initial: float | timedelta, cap: float | timedelta | None = None, jitter: float = 0
    ) -> Backoff:
        """Start at `initial` and add `initial` on each retry, up to `cap` (default: one hour)."""
        return cls._create("linear", initial, cap, jitter)

    @classmethod
    def fixed(cls, delay: float | timedelta, jitter: float = 0) -> Backoff:
        """Use the same delay before every retry."""
        seconds = validators.validate_seconds("delay", delay)
        return cls("fixed", seconds, 2 * seconds, jitter)

    @classmethod
    def from_delays(cls, delays: Sequence[float | timedelta], jitter: float = 0) -> Backoff:
        """Use `delays` in order, one before each retry. The last one repeats."""
        if not isinstance(delays, list | tuple) or not 1 <= len(delays) <= MAX_BACKOFF_DELAYS:
            raise InvalidOption(
                "backoff", f"expected a list of 1 to {MAX_BACKOFF_DELAYS} delays, got {delays!r:.80}."
            )
        seconds = tuple(validators.validate_seconds("backoff", delay) for delay in delays)
        return cls("exponential", next(filter(None, seconds), 0.0), max(seconds), jitter, seconds)

    @classmethod
    def from_stored(cls, fields: Sequence[Any] | None, delays: Sequence[float] | None) -> Backoff:
        """Restore a Backoff from its `stored_fields` and `delays`. Without `fields`, return the default."""
        return replace(cls(*fields), delays=tuple(delays or ())) if fields else DEFAULT_BACKOFF

    @property
    def stored_fields(self) -> tuple[str, float, float, float]:
        """The fields that 0.1.2 reads. `delays` is stored separately, because it accepts no other."""
        return self.strategy, self.initial, self.cap, self.jitter

    @classmethod
    def _create(
        cls, strategy: str, initial: float | timedelta, cap: float | timedelta | None, jitter: float
    ) -> Backoff:
        initial_seconds = validators.validate_seconds("initial", initial)
        return cls(
            strategy,
            initial_seconds,
            max(initial_seconds, 3600.0) if cap is None else validators.validate_seconds("cap", cap),
            jitter,
        )

    def delay(self, failures: int) -> float:
        """Return the delay in seconds after `failures` failed attempts.

        It is at most `cap`, including jitter, unless it comes from `delays`.
        """
        if self.delays:
            delay = self.delays[min(failures, len(self.delays)) - 1]
            return delay * random.uniform(1 - self.jitter, 1 + self.jitter)
        growth = {"fixed": 1, "linear": failures, "exponential": 2 ** min(failures - 1, 64)}[self.strategy]
        base = min(self.cap, self.initial * growth)
        return random.uniform(base * (1 - self.jitter), min(self.cap, base * (1 + self.jitter)))


DEFAULT_BACKOFF = Backoff.exponential()


class DefaultOptions(TypedDict, total=False):
    """The options that TASK_DEFAULTS, `@task` and `using()` all accept."""

    queue_name: str
    priority: int
    max_attempts: int
    timeout: float | timedelta | None
    backoff: Backoff | Sequence[float | timedelta]


class JobOptions(DefaultOptions, total=False):
    """The options that `using()` accepts."""

    run_after: datetime | timedelta | float | None
    start_by: datetime | timedelta | float | None
    idempotency_key: str | None
    tenant: str | None
    metadata: Mapping[str, Any] | None


BUILT_IN_DEFAULTS: Mapping[str, Any] = {
    "queue_name": "default",
    "priority": 0,
    "max_attempts": 10,
    "timeout": 3600.0,
    "backoff": DEFAULT_BACKOFF,
}


def _validate_backoff(option: str, value: Any) -> Backoff:
    if isinstance(value, list | tuple):
        return Backoff.from_delays(value)
    if not isinstance(value, Backoff):
        raise InvalidOption(
            option,
            f"expected Backoff.exponential(), .linear() or .fixed(), or a list of delays, got {value!r:.80}.",
        )
    return value


def validate_identifier(option: str, value: Any) -> str:
    """Validate a name. An int or UUID is converted to a string, because primary keys are often passed."""
    return validators.validate_name(option, str(value) if type(value) in (int, UUID) else value)


def validate_tenant(option: str, value: Any) -> str:
    return "" if value is None or value == "" else validate_identifier(option, value)


def validate_metadata(option: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidOption(option, f"expected a dict, got {type(value).__name__}.")
    try:
        text = json_codec.encode_strict(dict(value))
    except json_codec.ERRORS as error:
        raise InvalidOption(option, f"cannot be stored: {error}.") from None
    if len(text) > MAX_METADATA_LENGTH:
        raise InvalidOption(option, f"expected at most {MAX_METADATA_LENGTH:,} characters of JSON.")
    return dict(json_codec.decode(text))


DEFAULT_OPTION_VALIDATORS: Mapping[str, validators.Validator] = {
    "queue_name": validators.validate_name,
    "priority": validators.validate_integer,
    "max_attempts": validators.validate_count,
    "timeout": validators.allow_none(validators.validate_positive_seconds),
    "backoff": _validate_backoff,
}
JOB_OPTION_VALIDATORS: Mapping[str, validators.Validator] = {
    **DEFAULT_OPTION_VALIDATORS,
    "run_after": validators.allow_none(validators.validate_datetime_or_delay),
    "start_by": validators.allow_none(validators.validate_datetime_or_delay),
    "idempotency_key": validators.allow_none(validate_identifier),
    # None means the current tenant, and "" means no tenant.
    "tenant": validators.allow_none(validate_tenant),
    "metadata": validators.allow_none(validate_metadata),
}
