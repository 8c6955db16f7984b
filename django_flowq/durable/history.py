"""One run's view of its job's steps. `Context` and the step functions of this package use it."""

import threading
from contextvars import ContextVar
from typing import NoReturn

from django_flowq.db import database
from django_flowq.db.queries import checkpoints
from django_flowq.db.queries.checkpoints import StepRecord
from django_flowq.db.records import ClaimedJob, LeaseOwner, Wait
from django_flowq.exceptions import ClaimLost, PermanentError, Suspended
from django_flowq.models.attempt import CheckpointKind, CheckpointStatus
lazy from django_flowq.durable import step_names

MAX_STEPS = 10_000
MISMATCH = "mismatch"
"""The `kind` of the `Wait` of a job whose history does not fit the code."""

enclosing_history: ContextVar[History | None] = ContextVar("enclosing_history", default=None)
"""Set while a checkpoint's function runs."""


class Blocked(Exception):
    """The step cannot finish yet. `Context` converts it to a suspension."""

    def __init__(self, wait: Wait) -> None:
        super().__init__(wait.name)
        self.wait = wait


class History:
    """Loads the job's steps with one query, on first use. Several threads may call it."""

    def __init__(self, run: ClaimedJob, lease_owner: LeaseOwner) -> None:
        self.run = run
        self.lease_owner = lease_owner
        self.old_name_by_new: dict[str, str] = {}
        # The waits of the async steps that are blocked while other steps are still running.
        self.pending_waits: list[Wait] = []
        self._lock = threading.RLock()
        self._records: dict[str, StepRecord] | None = None
        self._kind_by_begun_name: dict[str, str] = {}
        # The stored steps that this run has not reached, and those of them that the code is known to lack.
        self._unvisited: dict[str, StepRecord] = {}
        self._missing_names: set[str] | None = None
        self._is_durable = False
        self._next_sequence = 0

    def begin_step(self, name: str, kind: CheckpointKind) -> StepRecord:
        """Return the step's record, whose `status` is None if it is new. Suspend on a history mismatch."""
        self.check_not_suspended()
        with self._lock:
            record = self._find_record(name, kind)
            self._unvisited.pop(record.name, None)
            if record.kind != kind:
                self.suspend(Wait(name, MISMATCH, missing_steps=[record.name]))
            self._is_durable |= kind != CheckpointKind.CHECKPOINT
            # Only a durable function is checked, because a plain job's checkpoints may differ by attempt.
            if record.status is None and (self._is_durable or self._has_durable_source()):
                self._check_new_step(name, kind)
        return record

    def save_step(self, record: StepRecord, status: CheckpointStatus) -> None:
        """Insert or update `record` with `status`. Raise ClaimLost unless the run still owns the job."""
        # A failure is renumbered, so that a replay can tell whether any step has followed it.
        if record.status is None or status == CheckpointStatus.FAILED:
            with self._lock:
                record.sequence, self._next_sequence = self._next_sequence, self._next_sequence + 1
        record.status = status
        if not checkpoints.save_step(self.run, self.lease_owner, record):
            raise ClaimLost

    def has_unvisited_steps(self) -> bool:
        """Whether an earlier run went past the current point of the function."""
        return bool(self._unvisited)

    def check_not_suspended(self) -> None:
        """Keep code that runs during a suspension, as in a `finally` block, from starting a step."""
        if self.run.waits:
            raise Suspended

    def check_can_suspend(self, name: str) -> None:
        """Raise PermanentError if suspending here would roll back or repeat work."""
        definition = self.run.definition
        if definition and (definition.atomic or definition.batch):
            problem = f"is not allowed in {self.run.task_name}, which is an atomic task or a batch task"
        elif database.is_any_user_transaction_open():
            problem = "is inside a transaction, which suspending would roll back. Move it out"
        elif enclosing_history.get() is self:
            problem = "is inside a checkpoint's function, which suspending would repeat. Move it out"
        else:
            return
        raise PermanentError(f"The step {name!r} {problem}.")

    def suspend(self, *waits: Wait) -> NoReturn:
        """End the run. Its outcome is a suspension even if the handler catches the exception."""
        self.run.waits = self.run.waits or [*self.pending_waits, *waits]
        raise Suspended from None

    def _find_record(self, name: str, kind: CheckpointKind) -> StepRecord:
        records = self._load_records()
        if name not in records and self.old_name_by_new.get(name) in records:
            name = self.old_name_by_new[name]
        previous_kind = self._kind_by_begun_name.get(name)
        if previous_kind and not previous_kind == kind == CheckpointKind.CHECKPOINT:
            raise build_duplicate_error(name)
        self._kind_by_begun_name[name] = kind
        record = records.get(name)
        # A checkpoint is tried again after an error or a rollback, so only the database knows its state.
        if previous_kind or (record and not record.is_loaded):
            record = next(iter(checkpoints.load_steps(self.run.id, name)), None)
        return record or StepRecord(name, kind, is_optional=enclosing_history.get() is self)

    def _load_records(self) -> dict[str, StepRecord]:
        if self._records is None:
            records = checkpoints.load_steps(self.run.id)
            self._records = {record.name: record for record in records}
            self._unvisited = {record.name: record for record in records if not record.is_optional}
            self._is_durable = any(record.kind != CheckpointKind.CHECKPOINT for record in records)
            self._next_sequence = max((record.sequence + 1 for record in records), default=0)
        return self._records

    def _find_patterns(self) -> frozenset[step_names.NamePattern]:
        return step_names.find_patterns(self.run.definition.func) if self.run.definition else frozenset()

    def _has_durable_source(self) -> bool:
        """Whether a job that was retried before its first durable step is a durable function."""
        patterns = self._find_patterns() if self._unvisited else ()
        return any(pattern.kind != CheckpointKind.CHECKPOINT for pattern in patterns)

    def _check_new_step(self, name: str, kind: CheckpointKind) -> None:
        # A patch has no effect of its own, and decides which steps the code reaches next.
        if kind != CheckpointKind.PATCH and (missing_names := self._find_missing_names()):
            self.suspend(Wait(name, MISMATCH, missing_steps=missing_names))
        if self._next_sequence >= MAX_STEPS:
            raise PermanentError(
                f"The step {name!r} exceeds the limit of {MAX_STEPS:,} steps for one job. "
                "Call context.restart(...) to continue with new arguments and an empty history."
            )

    def _find_missing_names(self) -> list[str]:
        """Return the unvisited steps that had an effect and that the rest of the code cannot reach."""
        if self._unvisited and self._missing_names is None:
            patterns = self._find_patterns()
            self._missing_names = {
                name
                for name, record in self._unvisited.items()
                if _has_effect(record) and not any(pattern.matches(name, record.kind) for pattern in patterns)
            }
        renamed = self.old_name_by_new.values()
        return sorted(
            name for name in self._missing_names or () if name in self._unvisited and name not in renamed
        )


def _has_effect(record: StepRecord) -> bool:
    if record.kind == CheckpointKind.PATCH:
        return False
    return record.kind == CheckpointKind.CHILDREN or record.status != CheckpointStatus.WAITING


def build_duplicate_error(name: str) -> PermanentError:
    return PermanentError(
        f"The checkpoint {name!r} is used twice in one run. Give each call its own name: in a loop, "
        "include the item's key."
    )
