"""The messages on the pipe between a supervisor and a worker process, and wake-ups between threads.

First the process sends its pid, and the supervisor sends the inherited state and the process's arguments. The
supervisor then sends tuples of a `Command` and its arguments. The process sends a `ProcessStatus`, or the set
of the short job ids whose claims it has lost.
"""

import socket
from contextlib import suppress
from enum import Enum, auto
from multiprocessing.connection import wait
from typing import Any


class Command(Enum):
    START = auto()
    DRAIN = auto()
    # Followed by a set of short job ids, or None for every job, and the exception to raise.
    INTERRUPT = auto()
    # Followed by a partition that has work. Only on SQLite, which has no notifications.
    WAKE = auto()
    # Followed by how many thread slots and async slots to leave idle for the jobs of draining processes.
    RESERVE = auto()


class ProcessStatus(Enum):
    READY = auto()
    # It takes no more jobs, so a replacement can start now.
    DRAINING = auto()
    DONE = auto()


class WakeupSocket:
    """Wakes a thread that is also waiting for other descriptors. Safe in a signal handler."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._is_pending = False

    def wake(self) -> None:
        if not self._is_pending:
            self._is_pending = True
            with suppress(OSError):
                self._writer.send(b"!")

    def wait(self, timeout: float, *waitables: Any) -> None:
        """Block until `wake`, `timeout` or a readable waitable. Read shared state only after it returns.

        A caller that reads the state earlier may miss a wake-up.
        """
        if self._reader in wait(
            [self._reader, *(waitable for waitable in waitables if waitable is not None)], max(0.0, timeout)
        ):
            self._reader.recv(4096)
            self._is_pending = False

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
