"""The executor that runs sync handlers on the main thread, where `signal.signal` works.

A worker process uses it when `concurrency` is 1.
"""

from collections.abc import Callable
from typing import cast

from django.db import connections

from django_flowq.db.records import ClaimedJob
from django_flowq.worker import os_utils, shared_state
from django_flowq.worker.process import process_signals
from django_flowq.worker.process.interrupts import Slot
from django_flowq.worker.process.thread_executor import ThreadExecutor


class MainThreadExecutor(ThreadExecutor):
    """An executor with one slot. It starts no handler thread: the main thread calls `serve_during`."""

    def _start_slots(self, slots: range) -> None:
        (slot_index,) = slots
        self._slots = [Slot()]
        self._offset = shared_state.get_slot_offset(slot_index)

    def serve_during(self, control: Callable[[], None]) -> None:
        """Call `control` on another thread, and run jobs on this one until it returns."""

        def control_then_stop() -> None:
            control()
            self._waiting.put(cast(ClaimedJob, None))

        # A handler thread starts with no connection, and this one may have opened some while apps loaded.
        connections.close_all()
        os_utils.start_critical_thread("control", control_then_stop)
        os_utils.call_or_exit("main thread", lambda: self._serve_slot(self._slots[0], self._offset))

    def _end_run(self, run: ClaimedJob, offset: int) -> None:
        process_signals.restore_handlers()
        super()._end_run(run, offset)
