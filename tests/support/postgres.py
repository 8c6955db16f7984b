"""A temporary PostgreSQL server, from the system's binaries."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.processes import find_free_port, freeze_process, is_dead
from tests.support.waiting import wait_until


def find_binaries():
    """Return the directory that contains initdb and pg_ctl, or None."""
    on_path = shutil.which("initdb")
    debian_paths = sorted(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3])
    )
    initdb = Path(on_path).resolve() if on_path else debian_paths[-1] if debian_paths else None
    return initdb and initdb.parent


def get_unprivileged_user():
    """Return keyword arguments for subprocess: PostgreSQL and PgBouncer refuse to run as root."""
    return {"user": "nobody"} if os.geteuid() == 0 else {}


def create_temp_directory(prefix):
    directory = Path(tempfile.mkdtemp(prefix=prefix))
    if get_unprivileged_user():
        shutil.chown(directory, **get_unprivileged_user())
    return directory


class Postgres:
    """`options` are server settings. All others, including durability, keep their defaults."""

    def __init__(self, **options):
        self.port = find_free_port()
        self.url = f"postgres://postgres@127.0.0.1:{self.port}/postgres"
        self._options = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "''",
            **options,
        }

    def __enter__(self):
        self.directory = create_temp_directory("flowq-postgres-")
        self._run_program(
            "initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"
        )
        self.start()
        return self

    def __exit__(self, *_):
        with suppress(subprocess.CalledProcessError):
            self._run_program("pg_ctl", "stop", "--mode=immediate")
        shutil.rmtree(self.directory, ignore_errors=True)

    @property
    def is_running(self):
        return (self.directory / "data" / "postmaster.pid").exists()

    def start(self):
        options = " ".join(f"-c {name}={value}" for name, value in self._options.items())
        self._run_program("pg_ctl", "start", "--wait", f"--log={self.directory / 'log'}", "-o", options)

    def crash(self):
        """SIGKILL every process of the server."""
        pid_file = self.directory / "data" / "postmaster.pid"
        server = psutil.Process(int(pid_file.read_text().split()[0]))
        freeze_process(server.pid)
        processes = [server, *server.children()]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: all(is_dead(process.pid) for process in processes))
        pid_file.unlink()

    def _run_program(self, program, *args):
        command = [find_binaries() / program, f"--pgdata={self.directory / 'data'}", *args]
        subprocess.run(
            command, check=True, capture_output=True, cwd=self.directory, **get_unprivileged_user()
        )
