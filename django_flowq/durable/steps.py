"""The durable steps of one run. `Context` validates the arguments and calls them.

Each method returns a finished step's value, or raises `Blocked`. `testing` has a version with no database.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, NoReturn

from django_flowq import encryption, json_codec
from django_flowq.db import clock, database, job_state
from django_flowq.db.records import Wait
from django_flowq.durable import children, messages
from django_flowq.durable.history import Blocked, History
from django_flowq.exceptions import ClaimLost
from django_flowq.models import Checkpoint, ChildLink, Job, Message
from django_flowq.models.attempt import CheckpointKind, CheckpointStatus
from django_flowq.models.encrypted_fields import StoredText

RESTART = "restart"
"""The `kind` of the `Wait` of a job that has restarted itself."""


class Steps:
    def __init__(self, history: History) -> None:
        self._history = history

    def sleep(self, name: str, until: datetime | timedelta) -> None:
        self._history.check_can_suspend(name)
        record = self._history.begin_step(name, CheckpointKind.SLEEP)
        if record.status == CheckpointStatus.COMPLETED:
            return
        now = clock.now()
        if record.due_at is None:
            record.due_at = now + until if isinstance(until, timedelta) else until
        if record.due_at <= now:
            self._history.save_step(record, CheckpointStatus.COMPLETED)
            return
        if record.status is None:
            self._history.save_step(record, CheckpointStatus.WAITING)
        raise Blocked(Wait(record.name, record.kind, record.due_at))

    def wait_for_message(self, name: str, topic: str, timeout: timedelta | None) -> Any:
        self._history.check_can_suspend(name)
        return messages.take_message(self._history, name, topic, timeout)

    def run_children(self, name: str, calls: Iterable[Any], return_exceptions: bool) -> list[Any]:
        self._history.check_can_suspend(name)
        return children.run_children(self._history, name, calls, return_exceptions)

    def is_patched(self, name: str) -> bool:
        self._history.check_can_suspend(name)
        record = self._history.begin_step(name, CheckpointKind.PATCH)
        if record.status is None:
            record.text = json_codec.encode(not self._history.has_unvisited_steps())
            self._history.save_step(record, CheckpointStatus.COMPLETED)
        return bool(record.get_stored_value()[0])

    def restart(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> NoReturn:
        history, run = self._history, self._history.run
        history.check_can_suspend(RESTART)
        history.check_not_suspended()
        assert run.definition is not None
        arguments = run.definition.arguments
        payload, types = arguments.encode(arguments.bind_arguments(args, dict(kwargs)))
        if run.is_encrypted:
            payload, types = encryption.encrypt(payload), encryption.encrypt(types)
        job = database.get_queryset(Job).filter(
            job_state.build_ownership_filter(history.lease_owner.id, run.runs), id=run.id
        )
        with database.atomic():
            # The counters are reset so that occasional errors cannot end a function that runs forever.
            if not job.update(payload=StoredText(payload), payload_types=types, failures=0, losses=0):
                raise ClaimLost
            database.get_queryset(Checkpoint).filter(job_id=run.id).delete()
            database.get_queryset(ChildLink).filter(job_id=run.id).delete()
            # A taken message with a key is kept, so that the key still rejects a duplicate.
            database.get_queryset(Message).filter(
                job_id=run.id, step_name__isnull=False, idempotency_key=None
            ).delete()
        history.suspend(Wait(RESTART, RESTART, clock.now()))
