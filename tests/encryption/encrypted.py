"""Encrypted tasks, which copy their argument into every value that a job stores."""

from decimal import Decimal
from typing import Any

from django_flowq import (
    Backoff,
    Concurrency,
    Debounce,
    Flow,
    PermanentError,
    RateLimit,
    Unique,
    batch_task,
    remote_task,
    task,
)


@task(encrypted=True)
def echo(value: Any) -> Any:
    return value


@task
def plain_echo(value: Any) -> Any:
    return value


@task(encrypted=True)
async def async_echo(value: Any) -> Any:
    return value


@task(encrypted=True, atomic=True)
def atomic_echo(value: Any) -> Any:
    return value


@batch_task(size=2, wait=0, encrypted=True)
def batch_echo(values: list[str]) -> list[str]:
    return values


remote_echo = remote_task("encryption.remote_echo", queue_name="remote", encrypted=True)


@task
def quote_letter(letter: Any) -> str:
    return letter.message


@task
def quote_workflow(workflow: Any) -> str:
    return str(workflow.error)


@task(
    encrypted=True, takes_context=True, max_attempts=2, backoff=Backoff.fixed(0), on_dead_letter=quote_letter
)
def fail_after_checkpoint(context, value: str) -> None:
    stored = context.checkpoint("first", lambda: {value: Decimal(1), "other": 1})
    context.progress(1, 2, value)
    raise ValueError(f"{stored} {context.metadata}")


@task
def plain_fail(value: str) -> None:
    raise PermanentError(value)


@task(sensitive=["value"], encrypted=True)
def fail_with_sensitive(value: str) -> None:
    raise PermanentError(f"refused {value}")


@task(encrypted=True, unique=Unique(key="value"), concurrency=Concurrency(1, key="value"))
def unique_echo(value: str) -> str:
    return value


@task(encrypted=True, debounce=Debounce(5, key="key"), rate_limit=RateLimit(10, key="key"))
def debounced_echo(key: str, value: str) -> str:
    return value


@task(encrypted=True, takes_context=True)
def collect(context, value: Any, is_restarted: bool = False) -> list[Any]:
    """A durable function whose children are plain tasks."""
    if not is_restarted:
        context.restart(value, is_restarted=True)
    message = context.wait_for_message("reply")
    flow = Flow("child flow").step("copy", plain_echo.prepare(value))
    child_result, flow_context = context.run_children("children", [plain_echo.prepare(value), flow])
    return [value, message, child_result, flow_context["copy"]]


def return_value(value):
    """For django.tasks, which requires a module-level function."""
    return value
