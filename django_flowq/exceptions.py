"""The exceptions that flowq raises, and those that handlers raise to control a job's outcome."""

from collections.abc import Iterable
from datetime import timedelta
from difflib import get_close_matches
from uuid import UUID

lazy from django_flowq.validators import validate_seconds


class FlowqError(Exception):
    """Base class of the errors that flowq raises to its callers."""


class InvalidPayload(FlowqError, ValueError):
    """An argument does not match the task's signature, or would not decode to an equal value."""

    category = "validation"


class PayloadTooLarge(InvalidPayload):
    """The arguments exceed FLOWQ["MAX_PAYLOAD_BYTES"]."""


class InvalidOption(FlowqError, ValueError):
    """An option is unknown or has an invalid value. `option` is its name."""

    category = "validation"

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(option, problem)
        self.option = option
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.option}: {self.problem}"


class InvalidWorkflow(FlowqError, ValueError):
    """A workflow's definition is invalid. Nothing was stored."""

    category = "validation"


class UnknownTask(FlowqError, LookupError):
    """No task with this name is registered in this process."""


class InvalidState(FlowqError):
    """The object's current state does not allow the operation."""


class JobNotCompleted(InvalidState):
    """The job has no return value, because it has not completed."""


class WaitTimeout(FlowqError, TimeoutError):
    """The job or workflow did not finish, or the message did not arrive, within the timeout."""


class ChildFailed(FlowqError):
    """A durable function's child ended without completing. `child_id` is a job's or a workflow's id."""

    # A retry of the parent would observe the same failure.
    category = "fatal"

    def __init__(self, step_name: str, index: int, child_id: UUID | None, status: str, error: str) -> None:
        super().__init__(step_name, index, child_id, status, error)
        self.step_name = step_name
        self.index = index
        self.child_id = child_id
        self.status = status
        self.error = error

    def __str__(self) -> str:
        summary = f"Child {self.index} of step {self.step_name!r} ({self.child_id}) ended as {self.status}"
        return f"{summary}: {self.error}" if self.error else f"{summary}."


class DecryptionError(FlowqError):
    """A stored value's key is not in FLOWQ["ENCRYPTION_KEYS"], or the value failed authentication."""


class QueueFull(FlowqError):
    """The queue is at its capacity. Nothing was enqueued."""

    category = "rate_limit"


class PermanentError(Exception):
    """Raise this in a handler to dead-letter the job immediately, regardless of its remaining attempts."""

    category = "fatal"


class Retry(Exception):
    """Raise this in a handler to use an attempt and choose the delay before the next one."""

    category = "transient"

    def __init__(self, message: str = "", *, after: float | timedelta | None = None) -> None:
        super().__init__(message or "The handler asked for a retry.")
        self.after = None if after is None else validate_seconds("after", after)


class Snooze(Exception):
    """Raise this in a handler to run again after a delay, without using an attempt."""

    def __init__(self, after: float | timedelta) -> None:
        super().__init__(after)
        self.after = validate_seconds("after", after)


class Interrupted(BaseException):
    """Raised inside a handler to stop it. It is a BaseException, so `except Exception` does not catch it."""


class JobTimedOut(Interrupted):
    """The handler exceeded its timeout."""


class JobCancelled(Interrupted):
    """The job was cancelled while it ran."""


class WorkerStopping(Interrupted):
    """The worker's grace period ended. The job is released without using an attempt."""


class Suspended(Interrupted):
    """A durable step must wait. The function runs again from the top when the job resumes."""


class ClaimLost(Interrupted):
    """Another worker owns the job now, so this run's outcome is discarded."""


def suggest_name(unknown_name: object, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known_names`, or lists them if none is close."""
    by_lowercase = {name.lower(): name for name in known_names}
    if matches := get_close_matches(str(unknown_name)[:200].strip().lower(), by_lowercase, n=1):
        return f"Did you mean {by_lowercase[matches[0]]!r}?"
    return f"Choose from: {', '.join(sorted(by_lowercase.values())[:30]) or '(none)'}."
