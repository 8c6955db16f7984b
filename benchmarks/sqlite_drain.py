"""Drain COUNT jobs on the database in the environment, and print the rate."""

import sys

import django
from django.core.management import call_command

if __name__ == "__main__":
    django.setup()
    call_command("migrate", run_syncdb=True, verbosity=0, skip_checks=True)

    from benchmarks.drain import build_enqueuer
    from benchmarks.harness import Bench
    from benchmarks.tasks import noop

    print("rate", Bench(1, 1).drain_rate(build_enqueuer(noop, int(sys.argv[1]))))
