"""The `Context` of a handler with `takes_context=True`. `execute` builds it, also for middleware."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from asgiref.sync import sync_to_async

from django_flowq import json_codec, validators
from django_flowq.db import database
from django_flowq.db.records import ClaimedJob, LeaseOwner
from django_flowq.exceptions import InvalidOption, JobCancelled, PermanentError
from django_flowq.jobs import owners, progress
from django_flowq.models.attempt import CheckpointKind, CheckpointStatus
from django_flowq.models.fields import to_project_datetime
from django_flowq.tasks import results
from django_flowq.tasks.results import ResultCodec
lazy from django_flowq.durable.history import Blocked, History, build_duplicate_error, enclosing_history
lazy from django_flowq.durable.steps import Steps

if TYPE_CHECKING:
    from django_flowq.db.queries.checkpoints import StepRecord
    from django_flowq.tasks.task import Call
    from django_flowq.workflows.flow import Flow

_STEP_POLL_SECONDS = 0.002

# Plain JSON values, and their type descriptor.
type StoredValue = tuple[Any, str | None]


@dataclass
class Runtime:
    """The services that the caller of `execute_job`, a worker process or `testing`, provides to runs."""

    lease_owner: LeaseOwner
    report_progress: Callable[[ClaimedJob], None]
    stopping: bool = False
    begin_commit: Callable[[ClaimedJob], None] = lambda run: None


class Context:
    """The running job's identity, progress reporting, checkpoints and durable steps."""

    def __init__(self, run: ClaimedJob, runtime: Runtime) -> None:
        self._run = run
        self._runtime = runtime
        self.job_id = run.id
        self.task_name = run.task_name
        self.queue_name = run.queue_name
        self.tenant = run.tenant
        self.attempt = run.failures + 1
        self._open_checkpoints: dict[str, object] = {}
        self._used_checkpoints: set[str] = set()
        self._new_records: dict[str, StepRecord] = {}

    @property
    def claimed_job(self) -> ClaimedJob:
        """The worker's record of this run, for flowq's own integrations. It is not a public API."""
        return self._run

    @property
    def scheduled_for(self) -> datetime | None:
        """The occurrence that a schedule made this job for."""
        seconds = self._run.scheduled_for
        return None if seconds is None else to_project_datetime(datetime.fromtimestamp(seconds, UTC))

    @property
    def cancelled(self) -> bool:
        """True once the job has been asked to stop."""
        return self._run.interruption is JobCancelled

    @property
    def stopping(self) -> bool:
        """True while the worker drains. A long job can checkpoint and raise `Snooze(0)`."""
        return self._runtime.stopping

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return dict(json_codec.decode(self._run.metadata or "{}"))

    @cached_property
    def results(self) -> Mapping[str, Any]:
        """The workflow's context. Empty outside a workflow."""
        return owners.get_results(self._run)

    @cached_property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger whose records carry `job_id`, `task_name` and `attempt`."""
        identity = {"job_id": str(self.job_id), "task_name": self.task_name, "attempt": self.attempt}
        return logging.LoggerAdapter(logging.getLogger(f"django_flowq.job.{self.task_name}"), identity)

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Report how far the job is. It never blocks, so async handlers call it too."""
        self._run.progress = progress.build_progress(done, total, message)
        self._runtime.report_progress(self._run)

    def checkpoint[T](self, name: str, fn: Callable[[], T], *, atomic: bool = False) -> T:
        """Call `fn` unless an earlier attempt did, and return its stored result either way.

        With `atomic`, the checkpoint and what `fn` writes to the same database commit together.
        """
        codec = self._get_codec(name, fn, atomic)
        if not atomic and database.is_in_user_transaction():
            raise PermanentError(
                f"The checkpoint {name!r} is inside a transaction, whose rollback would forget it and let "
                "its work be done twice. Move it out, or pass atomic=True if it only writes to the database."
            )
        with self._reserve_name(name) as name:
            if not (stored := self._read_checkpoint(name)):
                with self._open_transaction() if atomic else nullcontext():
                    with enclosing_history.set(self._history):
                        stored = _encode_checkpoint(codec, fn())
                    self._store_checkpoint(name, *stored)
        value: T = codec.decode(*stored)
        return value

    async def acheckpoint[T](
        self, name: str, fn: Callable[[], Awaitable[T] | T], *, atomic: bool = False
    ) -> T:
        """See `checkpoint`. With `atomic`, `fn` must be sync, and runs in a thread."""
        if atomic:
            return await sync_to_async(self.checkpoint)(name, fn, atomic=True)  # type: ignore[arg-type]
        codec = self._get_codec(name, fn)
        with self._reserve_name(name) as name:
            if not (stored := await sync_to_async(self._read_checkpoint)(name)):
                with enclosing_history.set(self._history):
                    returned = fn()
                    returned = await returned if inspect.isawaitable(returned) else returned
                stored = _encode_checkpoint(codec, returned)
                await sync_to_async(self._store_checkpoint)(name, *stored)
        value: T = await sync_to_async(codec.decode)(*stored)
        return value

    def sleep_for(self, name: str, duration: float | timedelta) -> None:
        """Suspend the job for `duration`, measured from the first run that reaches this step."""
        self._run_step(self._steps.sleep, name, _validate_duration("duration", duration))

    async def asleep_for(self, name: str, duration: float | timedelta) -> None:
        """See `sleep_for`."""
        await self._arun_step(self._steps.sleep, name, _validate_duration("duration", duration))

    def sleep_until(self, name: str, when: datetime) -> None:
        """Suspend the job until the `when` of the first run that reaches this step."""
        self._run_step(self._steps.sleep, name, _validate_datetime(when))

    async def asleep_until(self, name: str, when: datetime) -> None:
        """See `sleep_until`."""
        await self._arun_step(self._steps.sleep, name, _validate_datetime(when))

    def wait_for_message(
        self, name: str, *, topic: str | None = None, timeout: float | timedelta | None = None
    ) -> Any:
        """Take the job's oldest message with `topic`, which defaults to `name`. Raises WaitTimeout."""
        return self._run_step(self._steps.wait_for_message, name, *_validate_wait(name, topic, timeout))

    async def await_for_message(
        self, name: str, *, topic: str | None = None, timeout: float | timedelta | None = None
    ) -> Any:
        """See `wait_for_message`."""
        return await self._arun_step(
            self._steps.wait_for_message, name, *_validate_wait(name, topic, timeout)
        )

    def run_child(self, name: str, call: Call | Flow) -> Any:
        """Start `call` once, and return the job's result or the workflow's context. Raises ChildFailed."""
        return self.run_children(name, [call])[0]

    async def arun_child(self, name: str, call: Call | Flow) -> Any:
        """See `run_child`."""
        return (await self.arun_children(name, [call]))[0]

    def run_children(
        self, name: str, calls: Iterable[Call | Flow], *, return_exceptions: bool = False
    ) -> list[Any]:
        """Start `calls` once, wait until all have finished, and return their results in order.

        Raises the first ChildFailed, unless `return_exceptions` puts each one in the list.
        """
        return self._run_step(self._steps.run_children, name, calls, return_exceptions)

    async def arun_children(
        self, name: str, calls: Iterable[Call | Flow], *, return_exceptions: bool = False
    ) -> list[Any]:
        """See `run_children`."""
        return await self._arun_step(self._steps.run_children, name, calls, return_exceptions)

    def is_patched(self, name: str) -> bool:
        """Return False in a job that had passed this point before the call was deployed, otherwise True."""
        return self._run_step(self._steps.is_patched, name)

    async def ais_patched(self, name: str) -> bool:
        """See `is_patched`."""
        return await self._arun_step(self._steps.is_patched, name)

    def rename_step(self, old_name: str, new_name: str) -> None:
        """Make the step `new_name` use what is stored as `old_name`. Call it before the first step.

        It never blocks, so async handlers call it too.
        """
        old_name = validators.validate_name("old_name", old_name)
        self._history.old_name_by_new[validators.validate_name("new_name", new_name)] = old_name

    def restart(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        """End this run, and start the same job again with these arguments and an empty history."""
        self._steps.restart(args, kwargs)

    async def arestart(self, /, *args: Any, **kwargs: Any) -> None:
        """See `restart`."""
        await sync_to_async(self._steps.restart)(args, kwargs)

    @cached_property
    def _history(self) -> History:
        return History(self._run, self._runtime.lease_owner)

    @cached_property
    def _steps(self) -> Steps:
        return Steps(self._history)

    def _run_step[T](self, step: Callable[..., T], name: str, *args: Any) -> T:
        try:
            with self._reserve_name(name) as name:
                return step(name, *args)
        except Blocked as blocked:
            self._history.suspend(blocked.wait)

    async def _arun_step[T](self, step: Callable[..., T], name: str, *args: Any) -> T:
        """Like `_run_step`, but first wait for concurrent steps, whose results would be lost."""
        try:
            with self._reserve_name(name) as name:
                return await sync_to_async(step)(name, *args)
        except Blocked as blocked:
            wait = blocked.wait
        self._history.pending_waits.append(wait)
        try:
            # One iteration of the event loop lets a task that has just been created begin its step.
            await asyncio.sleep(0)
            while self._open_checkpoints:
                await asyncio.sleep(_STEP_POLL_SECONDS)
            self._history.suspend()
        finally:
            self._history.pending_waits.remove(wait)

    @contextmanager
    def _reserve_name(self, name: str) -> Iterator[str]:
        """Yield the validated `name`, and reject another call with it until the block exits."""
        name, token = validators.validate_name("name", name), object()
        self._history.check_not_suspended()
        if self._open_checkpoints.setdefault(name, token) is not token:
            raise build_duplicate_error(name)
        try:
            yield name
            self._used_checkpoints.add(name)
        finally:
            del self._open_checkpoints[name]

    def _get_codec(self, name: str, fn: Callable[[], Any], atomic: bool = False) -> ResultCodec:
        if self._run.definition and self._run.definition.atomic:
            raise PermanentError(
                f"checkpoint({name!r}) is not allowed: task {self.task_name} has atomic=True."
            )
        return results.get_result_codec(fn, atomic)

    def _read_checkpoint(self, name: str) -> StoredValue | None:
        # A name may be used again if `fn` raised, or if a rollback undid its atomic checkpoint.
        if (stored := self._fetch_checkpoint(name)) and name in self._used_checkpoints:
            raise build_duplicate_error(name)
        return stored

    def _open_transaction(self) -> AbstractContextManager[None]:
        """`testing.FakeContext` overrides this and the next two methods, so that it needs no database."""
        return database.atomic(savepoint=True)

    def _fetch_checkpoint(self, name: str) -> StoredValue | None:
        record = self._history.begin_step(name, CheckpointKind.CHECKPOINT)
        if record.status:
            return record.get_stored_value()
        self._new_records[name] = record
        return None

    def _store_checkpoint(self, name: str, json_value: Any, types: str | None) -> None:
        record = self._new_records.pop(name)
        record.text, record.types = json_codec.encode(json_value), types
        self._history.save_step(record, CheckpointStatus.COMPLETED)


def _encode_checkpoint(codec: ResultCodec, value: Any) -> StoredValue:
    text, types = codec.encode(value)
    return json_codec.decode(text), types


def _validate_duration(option: str, duration: float | timedelta) -> timedelta:
    return timedelta(seconds=validators.validate_seconds(option, duration))


def _validate_datetime(when: datetime) -> datetime | timedelta:
    if not isinstance(when, datetime):
        raise InvalidOption("when", f"expected a datetime, got {when!r:.80}.")
    return validators.validate_datetime_or_delay("when", when)


def _validate_wait(
    name: str, topic: str | None, timeout: float | timedelta | None
) -> tuple[str, timedelta | None]:
    topic = (
        validators.validate_name("name", name) if topic is None else validators.validate_name("topic", topic)
    )
    return topic, None if timeout is None else _validate_duration("timeout", timeout)
