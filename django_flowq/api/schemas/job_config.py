"""Converts between the API's `config` object and job options, for jobs, steps and schedules."""

from collections.abc import Mapping
from math import ceil
from typing import Annotated, Any

from msgspec import Meta

from django_flowq import validators
from django_flowq.api.schemas.common import Input, Name, Seconds, TimeoutSeconds, build_enum_meta
from django_flowq.options import Backoff
from django_flowq.tasks.task import Task

_STRATEGIES = ("fixed", "linear", "exponential")


class JobConfig(Input, frozen=True, kw_only=True):
    """What is unset stays as the task declares it."""

    priority: Annotated[int, Meta(ge=-validators.MAX_INTEGER, le=validators.MAX_INTEGER)] | None = None
    max_retries: (
        Annotated[int, Meta(ge=0, lt=validators.MAX_INTEGER, description="Runs after the first.")] | None
    ) = None
    timeout_secs: TimeoutSeconds | None = None
    retry_backoff: Annotated[str, build_enum_meta(_STRATEGIES)] | None = None
    retry_delay_secs: Seconds | None = None
    retry_max_delay_secs: Seconds | None = None
    jitter_factor: Annotated[float, Meta(ge=0, le=1)] | None = None


class JobConfigRequest(JobConfig, frozen=True, kw_only=True):
    queue: Name | None = None
    timeout: Annotated[TimeoutSeconds, Meta(description="Another name for timeout_secs.")] | None = None


def parse_job_options(
    config: JobConfig | None, task: Task[Any, Any], queue: str | None = None
) -> dict[str, Any]:
    """Return the keyword arguments for `task.using()`."""
    options: dict[str, Any] = {
        "queue_name": None if queue is None else validators.validate_name("queue", queue)
    }
    if config:
        options |= {
            "priority": config.priority,
            "max_attempts": None if config.max_retries is None else config.max_retries + 1,
            "timeout": getattr(config, "timeout", None) or config.timeout_secs,
            "backoff": _parse_backoff(config, task.options["backoff"]),
        }
    return {name: value for name, value in options.items() if value is not None}


def serialize_job_options(options: Mapping[str, Any]) -> JobConfig:
    """Serialize job options. Durations are rounded up, because clients accept only whole seconds."""
    attempts, timeout, backoff = (options.get(name) for name in ("max_attempts", "timeout", "backoff"))
    return JobConfig(
        priority=options.get("priority"),
        max_retries=attempts and attempts - 1,
        timeout_secs=timeout and round_up_seconds(timeout),
        retry_backoff=backoff and backoff.strategy,
        retry_delay_secs=backoff and round_up_seconds(backoff.initial),
        retry_max_delay_secs=backoff and round_up_seconds(backoff.cap),
        jitter_factor=backoff and backoff.jitter,
    )


def round_up_seconds(seconds: float) -> int:
    return min(ceil(seconds), validators.MAX_INTEGER)


def _parse_backoff(config: JobConfig, default: Backoff) -> Backoff | None:
    fields = (
        config.retry_backoff,
        config.retry_delay_secs,
        config.retry_max_delay_secs,
        config.jitter_factor,
    )
    if fields == (None,) * 4:
        return None
    strategy, initial, cap, jitter = fields
    if strategy is not None:
        strategy = validators.build_choice_validator(*_STRATEGIES)("config.retry_backoff", strategy)
    initial_delay = default.initial if initial is None else initial
    return Backoff(
        strategy or default.strategy,
        float(initial_delay),
        float(max(default.cap, initial_delay) if cap is None else cap),
        default.jitter if jitter is None else jitter,
    )
