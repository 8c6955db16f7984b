"""The executor of a worker process that runs async handlers, on one event loop."""

import asyncio
import contextvars
from contextlib import suppress
from queue import Empty
from time import monotonic_ns
from typing import Any

from asgiref.sync import sync_to_async

from django_flowq.db.records import ClaimedJob
from django_flowq.exceptions import Interrupted
from django_flowq.internals import asgiref as asgiref_internals
from django_flowq.jobs import execute
from django_flowq.worker import connection_cleanup, os_utils, shared_state
from django_flowq.worker.process import offload
from django_flowq.worker.process.executor import Executor
from django_flowq.worker.programs import forks

_YIELD_INTERVAL_NS = 1_000_000


class AsyncExecutor(Executor):
    """Each busy slot is one asyncio task that runs jobs in sequence, which is cheaper than one per job."""

    def _start_slots(self, slots: range) -> None:
        self._free_offsets = [shared_state.get_slot_offset(slot) for slot in slots]
        self._tasks: set[asyncio.Task[None]] = set()
        self._task_by_run: dict[ClaimedJob, asyncio.Task[Any]] = {}
        self._loop = asyncio.new_event_loop()
        # It runs Django's async ORM, and every other thread-sensitive call.
        asgiref_internals.set_thread_sensitive_executor(offload.ThreadSensitiveExecutor(self._loop))
        self._loop.set_default_executor(offload.OffloadExecutor(thread_name_prefix="flowq-offload"))
        os_utils.start_critical_thread("loop", self._run_loop)

    def submit(self, runs: list[ClaimedJob]) -> list[ClaimedJob]:
        rejected_runs = super().submit(runs)
        self._loop.call_soon_threadsafe(self._fill_slots)
        return rejected_runs

    def interrupt(self, run: ClaimedJob, kind: type[Interrupted]) -> None:
        run.interruption = kind
        # Listed before the cancellation, so that the handler's cleanup calls are not interrupted.
        calls = offload.get_calls(run)
        self._loop.call_soon_threadsafe(self._cancel_task, run)
        for call in calls:
            call.interrupt(kind)

    def _run_loop(self) -> None:
        # On this thread, because asgiref hides a context's cache clients from any other.
        self._context = connection_cleanup.create_base_context(is_concurrent=True)
        while True:
            # asyncio lets sys.exit() in a handler's own background task stop the loop.
            with suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()

    def _cancel_task(self, run: ClaimedJob) -> None:
        if task := self._task_by_run.get(run):
            task.cancel()

    def _fill_slots(self) -> None:
        for _ in range(min(len(self._free_offsets), self._waiting.qsize())):
            task = self._loop.create_task(
                self._serve_slot(self._free_offsets.pop()), context=self._context.copy()
            )
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve_slot(self, offset: int) -> None:
        task, yielded_at = asyncio.current_task(), monotonic_ns()
        assert task is not None
        initial_context, current_run, jobs = (
            contextvars.copy_context(),
            offload.current_run,
            offload.jobs_by_run,
        )
        try:
            # The task is not reused after a job that changed its context variables or was cancelled.
            while contextvars.copy_context() == initial_context and not task.cancelling():
                run = self._waiting.get_nowait()
                self._begin_run(run, offset)
                self._task_by_run[run] = task
                token = current_run.set(run)
                if run.interruption:
                    execute.set_failure(run, run.interruption())
                elif run.definition and run.definition.is_async:
                    await execute.aexecute_job(run, run.definition, self._runtime)
                else:
                    await self._execute_in_thread(run)
                forks.exit_if_forked(run)
                if run in jobs:
                    await offload.finish_job(run)
                current_run.reset(token)
                del self._task_by_run[run]
                self._end_run(run, offset)
                if monotonic_ns() - yielded_at > _YIELD_INTERVAL_NS:
                    await asyncio.sleep(0)
                    yielded_at = monotonic_ns()
        except Empty:
            pass
        finally:
            self._free_offsets.append(offset)
            self._fill_slots()

    async def _execute_in_thread(self, run: ClaimedJob) -> None:
        """Execute a job whose task was async when it was enqueued, and is now sync or unregistered."""
        call = asyncio.ensure_future(sync_to_async(execute.execute_job)(run, self._runtime))
        while not call.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([call])
        if error := call.exception():
            execute.set_failure(run, error)
