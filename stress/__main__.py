"""Run a million jobs under 200 faults, or with `soak` a steady load that is checked for leaks."""

import argparse
import logging
import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import django
from django.core.management import call_command
from django.db import connections

from stress import mutations
from stress.plan import FAULTS, WORKER_ROLE
from tests.support import postgres
lazy from stress import fault_run, soak


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m stress", description=__doc__)
    add = parser.add_argument
    add("mode", nargs="?", choices=["faults", "soak"], default="faults")
    add("--database", choices=["postgresql", "sqlite"], default="postgresql", type=str.lower)
    add("--jobs", type=int, default=1_000_000, help="Jobs to accept, at least (default 1000000).")
    add("--faults", type=int, default=200, help="Faults to inject (default 200).")
    add("--seed", type=int, default=1, help="Decides the mix and the faults, though not the timing.")
    add("--workers", type=int, default=3)
    add("--restarts", type=int, default=3, help="Restarts of each kind to time before the load (default 3).")
    add("--only", choices=FAULTS, help="Inject only this fault.")
    add("--timeout", type=float, default=60, help="Seconds without progress that count as stuck.")
    add("--mutation", choices=mutations.KINDS, help="Break the workers, to show that the checker fails.")
    add("--minutes", type=float, default=15, help="The length of a soak (default 15).")
    add(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="Keep the event log and the workers' logs in this new directory.",
    )
    options = parser.parse_args()
    if min(options.jobs, options.faults, options.restarts) < 0 or options.minutes <= 0 or options.workers < 2:
        parser.error("counts cannot be negative, --minutes must be above 0, and --workers at least 2")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists already")
    if options.database == "sqlite" and options.only and not FAULTS[options.only].supports_sqlite:
        parser.error(f"{options.only} needs a database server")
    if options.database == "postgresql" and not postgres.find_binaries():
        parser.error("PostgreSQL is not installed. Install it, or pass --database sqlite.")
    return options


def main():
    options = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with ExitStack() as stack:
        if directory := options.keep:
            directory.mkdir(parents=True)
        else:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="flowq-stress-")))
        directory, server = directory.resolve(), None
        if options.database == "postgresql":
            server = stack.enter_context(postgres.Postgres(max_connections=200))
        os.environ.update(
            DJANGO_SETTINGS_MODULE="stress.settings",
            STRESS_DIRECTORY=str(directory),
            STRESS_MODE=options.mode,
            STRESS_DATABASE_URL=server.url if server else f"sqlite:///{directory}/stress.sqlite3",
            STRESS_MUTATION=options.mutation or "",
            STRESS_RETENTION=str(min(30.0, options.minutes * 2)),
        )
        django.setup()
        # The producers log every outage too, and their tracebacks would obscure the report.
        logging.getLogger("django_flowq").addHandler(logging.FileHandler(directory / "producers.log"))
        stack.callback(connections.close_all)
        call_command("migrate", run_syncdb=True, verbosity=0)
        if server:
            with connections["default"].cursor() as cursor:
                cursor.execute(f"CREATE ROLE {WORKER_ROLE} LOGIN IN ROLE pg_read_all_data, pg_write_all_data")

        problems = (
            soak.run_soak(options, directory)
            if options.mode == "soak"
            else fault_run.run_faults(options, directory, server)
        )
    for problem in problems:
        print(f"FAILED {problem}")
    if not problems:
        print("PASSED")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
