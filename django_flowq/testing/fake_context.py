"""`FakeContext`, which a project's tests pass to a handler."""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime, timedelta
from typing import Any, NoReturn, override

from django_flowq import validators
from django_flowq.db.records import ClaimedJob, LeaseOwner, Wait
from django_flowq.durable.history import Blocked, build_duplicate_error
from django_flowq.durable.steps import RESTART, Steps
from django_flowq.exceptions import ChildFailed, JobCancelled, WaitTimeout
from django_flowq.jobs.context import Context, Runtime, StoredValue
from django_flowq.models.attempt import CheckpointKind
from django_flowq.models.ids import new_id


class FakeContext(Context):
    """A context for calling a handler directly. It needs no database.

    `reported` lists the handler's progress reports, and `checkpoints` maps checkpoint names to results.

    A sleep returns at once. `messages` maps topics to their values in order; without one, a wait times out,
    or raises Suspended if it has no timeout. `children` maps step names to lists of results, which may
    include ChildFailed. `steps` maps each durable step that was reached to its duration, topic or calls.
    """

    def __init__(
        self,
        *,
        attempt: int = 1,
        tenant: str = "",
        scheduled_for: datetime | None = None,
        results: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        checkpoints: Mapping[str, Any] | None = None,
        messages: Mapping[str, Iterable[Any]] | None = None,
        children: Mapping[str, Iterable[Any]] | None = None,
        patches: Mapping[str, bool] | None = None,
        cancelled: bool = False,
        stopping: bool = False,
    ) -> None:
        self.reported: list[dict[str, Any] | None] = []
        self.checkpoints = dict(checkpoints or {})
        self._checkpoint_types: dict[str, str | None] = {}
        occurrence = None if scheduled_for is None else validators.to_utc(scheduled_for).timestamp()
        run = ClaimedJob(
            priority=0,
            due_at=0,
            id=new_id(),
            task_name="test",
            queue_name="default",
            payload="{}",
            payload_types=None,
            tenant=tenant,
            timeout=None,
            runs=0,
            failures=attempt - 1,
            losses=0,
            watched=False,
            step_id=None,
            gate=None,
            traits=None,
            metadata=None,
            scheduled_for=occurrence,
            claimed_at=0,
        )
        run.interruption = JobCancelled if cancelled else None
        super().__init__(
            run, Runtime(LeaseOwner(0, "test"), lambda run: self.reported.append(run.progress), stopping)
        )
        self.results, self.metadata = dict(results or {}), dict(metadata or {})
        self.steps: dict[str, Any] = {}
        self.messages = {topic: deque(values) for topic, values in (messages or {}).items()}
        self.children = {name: list(values) for name, values in (children or {}).items()}
        self.patches = dict(patches or {})
        self._steps = _FakeSteps(self)

    @override
    def _open_transaction(self) -> AbstractContextManager[None]:
        return nullcontext()

    @override
    def _fetch_checkpoint(self, name: str) -> StoredValue | None:
        return (
            (self.checkpoints[name], self._checkpoint_types.get(name)) if name in self.checkpoints else None
        )

    @override
    def _store_checkpoint(self, name: str, json_value: Any, types: str | None) -> None:
        self.checkpoints[name], self._checkpoint_types[name] = json_value, types


class _FakeSteps(Steps):
    def __init__(self, context: FakeContext) -> None:
        super().__init__(context._history)
        self._context = context

    @override
    def sleep(self, name: str, until: datetime | timedelta) -> None:
        self._record_step(name, until)

    @override
    def wait_for_message(self, name: str, topic: str, timeout: timedelta | None) -> Any:
        self._record_step(name, topic)
        if inbox := self._context.messages.get(topic):
            return inbox.popleft()
        if timeout is None:
            raise Blocked(Wait(name, CheckpointKind.MESSAGE, topic=topic))
        raise WaitTimeout(f"FakeContext has no message with the topic {topic!r}.")

    @override
    def run_children(self, name: str, calls: Iterable[Any], return_exceptions: bool) -> list[Any]:
        self._record_step(name, calls := list(calls))
        if len(values := self._context.children.get(name, [])) != len(calls):
            raise AssertionError(f"children[{name!r}] has {len(values)} results, expected {len(calls)}.")
        for value in values:
            if isinstance(value, ChildFailed) and not return_exceptions:
                raise value
        return list(values)

    @override
    def is_patched(self, name: str) -> bool:
        self._record_step(name, is_patched := self._context.patches.get(name, True))
        return is_patched

    @override
    def restart(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> NoReturn:
        self._record_step(RESTART, (args, kwargs))
        self._history.suspend(Wait(RESTART, RESTART))

    def _record_step(self, name: str, argument: Any) -> None:
        if name in self._context.steps or name in self._context.checkpoints:
            raise build_duplicate_error(name)
        self._context.steps[name] = argument
