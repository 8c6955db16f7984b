"""python -m tests [PYTEST ARGUMENTS]: the suite on SQLite, then on PostgreSQL.

PostgreSQL is the server in FLOWQ_TEST_DATABASE_URL, or else a temporary one from the system's binaries.
"""

import os
import subprocess
import sys
from contextlib import ExitStack

from tests.support import postgres

# Most of a test's time is spent waiting for other processes.
_PARALLEL_ARGUMENTS = [
    "-n",
    str(min(8, (os.cpu_count() or 1) + 2)),
    "--dist",
    "loadfile",
    "--no-loadscope-reorder",
]
# No test needs this server to survive a power loss, or to replicate.
_NON_DURABLE_SETTINGS = {
    "fsync": "off",
    "full_page_writes": "off",
    "wal_level": "minimal",
    "max_wal_senders": 0,
}


def run_suite(name, url):
    print(f"== {name}", flush=True)
    command = [sys.executable, "-m", "pytest", "-q", "-rsfE", *_PARALLEL_ARGUMENTS, *sys.argv[1:]]
    # Without bytecode files, each process would compile every test module again.
    environment = os.environ | {"FLOWQ_TEST_DATABASE_URL": url, "PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.run(command, env=environment).returncode


def main():
    url = os.environ.get("FLOWQ_TEST_DATABASE_URL")
    sqlite_exit_code = run_suite("SQLite", "")
    with ExitStack() as stack:
        if not url and postgres.find_binaries():
            url = stack.enter_context(postgres.Postgres(max_connections=300, **_NON_DURABLE_SETTINGS)).url
        if url:
            return run_suite("PostgreSQL", url) or sqlite_exit_code
    print("SKIPPED every test on PostgreSQL. Install it, or set FLOWQ_TEST_DATABASE_URL to a server's URL.")
    return 1 if os.environ.get("CI") else sqlite_exit_code


if __name__ == "__main__":
    sys.exit(main())
