"""Starts a worker process for the supervisor, as an ordinary Python program.

`multiprocessing` would close its stdin, force its start method, need /dev/shm, and refuse to run in a
daemonic process such as a parallel test runner's.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import connection
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

# The guardian forks before anything large is imported, so that it stays small.
_ENTRY_POINT = """\
import sys; sys.path[:] = sys.argv[2:]
from django_flowq.worker.programs import guardian; guardian.fork_worker()
from django_flowq.worker.process import bootstrap; bootstrap.run_worker(int(sys.argv[1]))"""


def start_process(
    pipe: connection.Connection[Any, Any], memory_descriptor: int | None
) -> subprocess.Popen[bytes]:
    """Start an interpreter that inherits `pipe`, `memory_descriptor` and the standard streams."""
    command = [sys.executable, *_get_interpreter_options(), "-c", _ENTRY_POINT, str(pipe.fileno())]
    command += map(str, sys.path)
    if sys.platform == "win32":
        os.set_handle_inheritable(pipe.fileno(), True)
        startup_info = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [pipe.fileno()]})
        return subprocess.Popen(command, startupinfo=startup_info)
    assert memory_descriptor is not None
    # It inherits the mask, so a signal to the whole process group stays pending until it has its handlers.
    with _block_stop_signals():
        return subprocess.Popen(command, pass_fds=(pipe.fileno(), memory_descriptor))


def open_pipe(descriptor: int) -> connection.Connection[Any, Any]:
    """In the new process, open the pipe that `start_process` passed. Handlers' programs do not inherit it."""
    if sys.platform == "win32":
        os.set_handle_inheritable(descriptor, False)
        return connection.PipeConnection(descriptor)
    os.set_inheritable(descriptor, False)
    return connection.Connection(descriptor)


def unblock_stop_signals() -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextmanager
def _block_stop_signals() -> Iterator[None]:
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _get_interpreter_options() -> list[str]:
    """Return the interpreter's options that the environment does not pass on, such as -O, -W and -X."""
    flags = sys.flags
    counts = {
        "O": flags.optimize,
        "B": flags.dont_write_bytecode,
        "b": flags.bytes_warning,
        "E": flags.ignore_environment,
        "s": flags.no_user_site,
        "S": flags.no_site,
        "P": flags.safe_path,
        "u": getattr(sys.__stdout__, "write_through", False),
    }
    return [
        *(f"-{letter * count}" for letter, count in counts.items() if count),
        *(f"-W{option}" for option in sys.warnoptions),
        *(f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()),
    ]
