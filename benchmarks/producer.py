"""On each signal, enqueue one job at a time for SECONDS and print the rate. SIGUSR2 means no wake-ups."""

import signal
import sys
import time

import django

lazy from benchmarks.tasks import noop
lazy from django_flowq.events import wakeups

SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    django.setup()

    duration, open_coalescing_window = float(sys.argv[1]), wakeups.open_coalescing_window
    noop.enqueue()
    print("ready")
    while signal_number := signal.sigwait(SIGNALS):
        wakeups.open_coalescing_window = (
            open_coalescing_window if signal_number == signal.SIGUSR1 else lambda topic: None
        )
        deadline, count = time.monotonic() + duration, 0
        while time.monotonic() < deadline:
            noop.enqueue(count)
            count += 1
        print(count / duration)
