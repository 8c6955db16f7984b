"""What child processes run. It imports no model, so that every start method can load it."""

import os
import signal
import time


def record_pid_and_sleep(path):
    with open(path, "a") as file:
        file.write(f"{os.getpid()}\n")
    time.sleep(3600)


def describe_signals():
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGURG)]
    is_default = handlers == [signal.SIG_DFL, signal.default_int_handler, signal.SIG_DFL]
    return [is_default, sorted(signal.pthread_sigmask(signal.SIG_BLOCK, ()))]
