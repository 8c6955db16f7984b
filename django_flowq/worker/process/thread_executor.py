"""The executor of a worker process that runs sync handlers, on one thread for each slot."""

import threading
from functools import partial

from django_flowq.db.records import ClaimedJob
from django_flowq.exceptions import Interrupted, PermanentError
from django_flowq.jobs import execute
from django_flowq.worker import connection_cleanup, os_utils, shared_state
from django_flowq.worker.process.executor import Executor
from django_flowq.worker.process.interrupts import Slot, interrupt
from django_flowq.worker.programs import forks, spawn_hooks


class ThreadExecutor(Executor):
    def _start_slots(self, slots: range) -> None:
        self._slots = [Slot() for _ in slots]
        for slot_index, slot in zip(slots, self._slots, strict=True):
            os_utils.start_critical_thread(
                f"handler-{slot_index}",
                partial(self._serve_slot, slot, shared_state.get_slot_offset(slot_index)),
            )

    def interrupt(self, run: ClaimedJob, kind: type[Interrupted]) -> None:
        interrupt(run, kind, self._slots)

    def _serve_slot(self, slot: Slot, offset: int) -> None:
        """Execute queued runs on the calling thread, until None is queued."""
        slot.thread_id = threading.get_ident()
        slot.connections = job_connections = connection_cleanup.get_job_connections()
        copy_base_context = connection_cleanup.create_base_context().copy
        get_run, begin_run, end_run, runtime = (
            self._waiting.get,
            self._begin_run,
            self._end_run,
            self._runtime,
        )
        thread_state = spawn_hooks.thread_state
        while run := get_run():
            thread_state.run = run
            begin_run(run, offset)
            # A run is interrupted at most once, so one `except` clause suffices, wherever that is raised.
            try:
                slot.enter(run)
                copy_base_context().run(execute.execute_job, run, runtime)
                forks.exit_if_forked(run)
                slot.leave(run)
            except Interrupted as error:
                slot.leave(run)
                if not run.failure:
                    execute.set_failure(run, error)
            if (
                job_connections
                and connection_cleanup.clean_up_connections(job_connections, run.interruption is not None)
                and not run.failure
            ):
                execute.set_failure(run, PermanentError(connection_cleanup.OPEN_TRANSACTION_MESSAGE))
            end_run(run, offset)
