"""The limits that a task can declare. The `limits` package enforces them.

A `key` is an argument's name, a function that takes any of the arguments by name, or TENANT. Tasks that give
a limit the same `name` share it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum
from typing import Any, Final, cast

from django_flowq import validators
from django_flowq.exceptions import InvalidOption


class KeySource(Enum):
    """A limit key that comes from the job and not from its arguments."""

    TENANT = "tenant"


TENANT: Final = KeySource.TENANT
"""As the `key` of a Concurrency, RateLimit or Breaker, gives each tenant a separate limit."""

Key = str | Callable[..., Any] | None

MAX_BATCH_SIZE = 10_000
MAX_LIMITS_PER_OPTION = 8


def _validate_key(option: str, value: Any) -> Any:
    if value is None or callable(value):
        return value
    if not isinstance(value, str):
        raise InvalidOption(option, f"expected an argument's name or a function, got {value!r:.80}.")
    return validators.validate_name(option, value)


def _validate_key_or_tenant(option: str, value: Any) -> Any:
    return value if value is TENANT else _validate_key(option, value)


_validate_optional_name = validators.allow_none(validators.validate_name)


def _validate_fields(limit: object, /, **field_validators: validators.Validator) -> None:
    for field, validate in field_validators.items():
        object.__setattr__(limit, field, validate(f"{type(limit).__name__}.{field}", getattr(limit, field)))


@dataclass(frozen=True)
class Concurrency:
    """At most `limit` jobs run concurrently, per key if `key` is set.

    With `limit=1` they run in order, and a job that awaits a retry blocks later jobs unless `ordered=False`.
    With `stop_on_dead_letter`, so does a dead letter, until it is replayed or purged.
    """

    limit: int
    key: Key | KeySource = None
    name: str | None = None
    ordered: bool = True
    stop_on_dead_letter: bool = False

    def __post_init__(self) -> None:
        _validate_fields(
            self,
            limit=validators.validate_count,
            key=_validate_key_or_tenant,
            name=_validate_optional_name,
            ordered=validators.validate_boolean,
            stop_on_dead_letter=validators.validate_boolean,
        )
        if self.stop_on_dead_letter and not self.is_ordered:
            raise InvalidOption("Concurrency.stop_on_dead_letter", "it requires limit=1 and ordered=True.")

    @property
    def is_ordered(self) -> bool:
        return self.limit == 1 and self.ordered


@dataclass(frozen=True)
class RateLimit:
    """At most `limit` jobs start in any window of `per` seconds, per key if `key` is set."""

    limit: int
    per: float | timedelta = 1
    key: Key | KeySource = None
    name: str | None = None

    def __post_init__(self) -> None:
        _validate_fields(
            self,
            limit=validators.validate_count,
            per=validators.validate_positive_seconds,
            key=_validate_key_or_tenant,
            name=_validate_optional_name,
        )

    @property
    def window_seconds(self) -> float:
        """`per` in seconds."""
        # `__post_init__` has converted a timedelta.
        return cast(float, self.per)


@dataclass(frozen=True)
class Breaker:
    """A circuit breaker, per key if `key` is set.

    It opens after `failure_threshold` consecutive failures, and admits up to `half_open_max` probe jobs after
    `reset_timeout`.
    """

    name: str
    failure_threshold: int = 5
    reset_timeout: float | timedelta = 30
    half_open_max: int = 1
    key: Key | KeySource = None

    def __post_init__(self) -> None:
        _validate_fields(
            self,
            name=validators.validate_name,
            failure_threshold=validators.validate_count,
            reset_timeout=validators.validate_positive_seconds,
            half_open_max=validators.validate_count,
            key=_validate_key_or_tenant,
        )


@dataclass(frozen=True)
class Unique:
    """One unfinished job for each key and tenant. Without a key, all the arguments are the key."""

    key: Key = None
    name: str | None = None

    def __post_init__(self) -> None:
        _validate_fields(self, key=_validate_key, name=_validate_optional_name)


@dataclass(frozen=True)
class Debounce:
    """Run once, with the last payload, when a key has had no enqueue for `delay`, or after `max_wait`.

    Without a key, all the arguments are the key.
    """

    delay: float | timedelta
    key: Key = None
    max_wait: float | timedelta | None = None

    def __post_init__(self) -> None:
        _validate_fields(
            self,
            delay=validators.validate_seconds,
            key=_validate_key,
            max_wait=validators.allow_none(validators.validate_seconds),
        )
        if self.max_wait_timedelta is not None and self.max_wait_timedelta < self.delay_timedelta:
            raise InvalidOption("Debounce.max_wait", "expected a duration at least as long as the delay.")

    @property
    def delay_timedelta(self) -> timedelta:
        """`delay` as a timedelta."""
        return timedelta(seconds=validators.validate_seconds("delay", self.delay))

    @property
    def max_wait_timedelta(self) -> timedelta | None:
        """`max_wait` as a timedelta."""
        return (
            None
            if self.max_wait is None
            else timedelta(seconds=validators.validate_seconds("max_wait", self.max_wait))
        )


@dataclass(frozen=True)
class Batch:
    """The `size` and `wait` arguments of `batch_task`."""

    size: int
    wait: float


def build_limit_validator(limit_class: type) -> validators.Validator:
    def validate(option: str, value: Any) -> Any:
        if value is not None and not isinstance(value, limit_class):
            raise InvalidOption(option, f"expected {limit_class.__name__}(...), got {value!r:.80}.")
        return value

    return validate


type Limit = Concurrency | RateLimit | Breaker


def _build_limits_validator(limit_class: type[Limit]) -> validators.Validator:
    """Return a validator that converts None, one limit or a list of limits to a tuple."""

    def validate(option: str, value: Any) -> tuple[Limit, ...]:
        items = value if isinstance(value, list | tuple) else () if value is None else (value,)
        limits = [
            Concurrency(item) if limit_class is Concurrency and type(item) is int else item for item in items
        ]
        if not all(isinstance(limit, limit_class) for limit in limits):
            raise InvalidOption(
                option, f"expected {limit_class.__name__}(...) or a list of them, got {value!r:.80}."
            )
        if len(limits) > MAX_LIMITS_PER_OPTION:
            raise InvalidOption(
                option, f"expected at most {MAX_LIMITS_PER_OPTION} limits, got {len(limits)}."
            )
        if len(set(names := [limit.name for limit in limits if limit.name])) < len(names):
            raise InvalidOption(option, f"expected a different name for each limit, got {names}.")
        if limit_class is Concurrency:
            if sum(limit.stop_on_dead_letter for limit in limits) > 1:
                raise InvalidOption(option, "only one limit of a task can have stop_on_dead_letter=True.")
            # Only the first can keep its jobs in order, because only its key is indexed.
            limits.sort(key=lambda limit: (not limit.stop_on_dead_letter, not limit.is_ordered))
        return tuple(limits)

    return validate


LIMIT_VALIDATORS: Mapping[str, validators.Validator] = {
    "concurrency": _build_limits_validator(Concurrency),
    "rate_limit": _build_limits_validator(RateLimit),
    "breaker": _build_limits_validator(Breaker),
}


def _validate_default_limits(option: str, value: Any) -> tuple[Limit, ...]:
    limits: tuple[Limit, ...] = LIMIT_VALIDATORS[option.rpartition(".")[2]](option, value)
    if any(limit.key not in (None, TENANT) for limit in limits):
        raise InvalidOption(option, "expected no key or key=TENANT, because tasks have different arguments.")
    return limits


DEFAULT_LIMIT_VALIDATORS = dict.fromkeys(LIMIT_VALIDATORS, _validate_default_limits)
