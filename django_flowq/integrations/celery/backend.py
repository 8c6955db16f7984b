"""Celery's result backend for `flowq://`. During a run, its writes go to the run's outbox."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from celery import states
from celery.backends.base import KeyValueStoreBackend
from celery.exceptions import TimeoutError
from celery.result import GroupResult
from kombu.utils.encoding import bytes_to_str, ensure_bytes

from django_flowq.db import database
from django_flowq.db.queries import celery as queries
from django_flowq.events import wait
from django_flowq.integrations.celery import chords, publish, revocations, waiting, worker
from django_flowq.integrations.celery.blocking import allow_in_event_loop, call_on_own_connection
from django_flowq.integrations.celery.outbox import Outbox, current_outbox, get_open_outbox
from django_flowq.integrations.celery.outcomes import commit_outboxes
from django_flowq.models.celery import CeleryResult

_MIN_POLL_SECONDS = 0.002
_DEFAULT_INTERVAL_SECONDS = 0.5

type Meta = dict[str, Any]


class Backend(KeyValueStoreBackend):  # type: ignore[misc]
    key_t = bytes_to_str
    supports_native_join = True
    supports_result_compression = True
    supports_failure_expires = True

    def get(self, key: str) -> bytes | None:
        return self.mget([key])[0]

    @allow_in_event_loop
    def mget(self, keys: list[str]) -> list[bytes | None]:
        values = queries.fetch_results(keys)
        if outbox := get_open_outbox():
            values |= {key: row.value for key, row in outbox.results.items()}
        return [values.get(key) for key in keys]

    def set(self, key: str, value: str | bytes, state: str | None = None) -> None:
        expires = self.expires
        if state == states.FAILURE and self.app.conf.result_failure_expires is not None:
            expires = self.prepare_expires(self.app.conf.result_failure_expires)
        expires_at = time.time() + expires if expires else None
        with _write_to_outbox() as outbox:
            if not (key in outbox.results and outbox.results[key].is_success):
                is_success = state == states.SUCCESS
                outbox.results[key] = queries.ResultRow(key, ensure_bytes(value), is_success, expires_at)

    @allow_in_event_loop
    def delete(self, key: str) -> None:
        if outbox := get_open_outbox():
            outbox.results.pop(key, None)
        database.get_queryset(CeleryResult).filter(key=key).delete()

    def cleanup(self) -> None:
        """Called daily by Celery's `celery.backend_cleanup` task."""
        database.get_queryset(CeleryResult).filter(expires_at__lt=time.time()).delete()
        chords.delete_abandoned_chords()
        revocations.delete_expired_revocations()

    def _store_result(
        self, task_id: str, result: Any, state: str, traceback: Any = None, request: Any = None, **_: Any
    ) -> Any:
        """Unlike the base class's, it does not read first: the write itself keeps a stored success."""
        meta = self._get_result_meta(result=result, state=state, traceback=traceback, request=request)
        self.set(
            self.get_key_for_task(task_id), self.encode(meta | {"task_id": bytes_to_str(task_id)}), state
        )
        return result

    def apply_chord(self, header_result_args: tuple[Any, Any], body: Any, **_: Any) -> None:
        """A header that contains groups is saved, because its parts alone do not give its structure."""
        group_id, results = header_result_args
        # A lazy header must not be consumed here.
        if type(results) not in (list, tuple) or not results:
            return
        if any(isinstance(result, GroupResult) for result in results):
            self.app.GroupResult(group_id, results).save(backend=self)
        elif all(result.parent is None for result in results):
            # A header of single tasks, for which Celery is certain to call `set_chord_size`.
            publish.begin_header(group_id)

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        """Celery calls it just before it publishes the header's last task."""
        publish.end_header(group_id)
        with _write_to_outbox() as outbox:
            outbox.chord_sizes[group_id] = chord_size

    def add_to_chord(self, chord_id: str, result: Any) -> None:
        with _write_to_outbox() as outbox:
            outbox.chord_additions.append(chord_id)

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        if request.group and request.id:
            value = ensure_bytes(self.encode({"status": state, "result": self.encode_result(result, state)}))
            part = queries.ChordPartRow(request.group, request.id, request.group_index, value)
            with _write_to_outbox() as outbox:
                outbox.chord_parts.append((part, request))

    def wait_for_pending(
        self,
        result: Any,
        timeout: float | None = None,
        interval: float | None = None,
        on_message: Callable[[Meta], None] | None = None,
        on_interval: Callable[[], None] | None = None,
        callback: Any = None,
        propagate: bool = True,
        **_: Any,
    ) -> Any:
        ((_task_id, meta),) = self.get_many(
            [result.id], timeout, interval, on_message=on_message, on_interval=on_interval
        )
        if on_interval and meta["status"] in states.PROPAGATE_STATES:
            # As on Redis, the error of a chord's header is raised in preference to the body's ChordError.
            on_interval()
        # It reads a success from the cache that `get_many` has filled.
        return super().wait_for_pending(result, timeout=0, callback=callback, propagate=propagate)

    def get_many(
        self,
        task_ids: Collection[str],
        timeout: float | None = None,
        interval: float | None = None,
        on_message: Callable[[Meta], None] | None = None,
        on_interval: Callable[[], None] | None = None,
        max_iterations: int | None = None,
        READY_STATES: Collection[str] = states.READY_STATES,
        **_: Any,
    ) -> Iterator[tuple[str, Meta]]:
        """Yield each task's id and state as it becomes ready. It reads at least every `interval`."""
        self._ensure_not_eager()
        pending_ids = {self.get_key_for_task(task_id): task_id for task_id in task_ids}
        seen_values: dict[str, bytes] = {}
        started_at, callback_elapsed = time.monotonic(), 0.0
        with waiting.subscribe(pending_ids) as subscription:
            keys = list(pending_ids)
            while True:
                for key, value in zip(keys, self.mget(keys), strict=True):
                    if value is None or value == seen_values.get(key):
                        continue
                    meta = self.decode_result(value)
                    if on_message:
                        on_message(meta)
                    if meta["status"] not in READY_STATES:
                        seen_values[key] = value
                        continue
                    if meta["status"] == states.SUCCESS:
                        self._cache[pending_ids[key]] = meta
                    yield pending_ids.pop(key), meta
                if not pending_ids or max_iterations == 1:
                    return
                elapsed = time.monotonic() - started_at
                if timeout is not None and elapsed >= timeout:
                    raise TimeoutError("The operation timed out.")
                _check_visibility()
                pause = interval or _DEFAULT_INTERVAL_SECONDS
                # It reads the state of every parent of the result, so a short wait omits it.
                if on_interval and elapsed >= callback_elapsed + pause:
                    callback_elapsed = elapsed
                    on_interval()
                if not waiting.is_listening():
                    pause = min(pause, max(_MIN_POLL_SECONDS, elapsed / 5))
                changed_keys = subscription.wait(pause if timeout is None else min(pause, timeout - elapsed))
                keys = list(pending_ids.keys() & changed_keys if changed_keys else pending_ids)


@allow_in_event_loop
def _check_visibility() -> None:
    wait.check_can_observe("The Celery task", publish.PUBLISH_MARKER)


@contextmanager
def _write_to_outbox() -> Iterator[Outbox]:
    """Yield the run's open outbox, or one that is committed at the end of the block."""
    if outbox := get_open_outbox():
        yield outbox
        return
    running = current_outbox.get()
    yield (outbox := Outbox(running.run if running else None))
    _commit_now(outbox)


@allow_in_event_loop
def _commit_now(outbox: Outbox) -> None:
    is_progress = outbox.run and outbox.results and worker.is_worker_process()
    if (
        is_progress
        and not database.get_backend().has_global_write_lock
        and database.get_connection().in_atomic_block
    ):
        # `update_state` must be visible before the task's own transaction commits.
        call_on_own_connection(lambda: commit_outboxes([outbox]))
    else:
        commit_outboxes([outbox])
