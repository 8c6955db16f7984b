"""A temporary PgBouncer in transaction mode, in front of a `Postgres`."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

from tests.support.postgres import create_temp_directory, get_unprivileged_user
from tests.support.processes import find_free_port
from tests.support.waiting import wait_until

_CONFIGURATION = """
[databases]
* = host=127.0.0.1 port={server_port} user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = {pool_size}
server_round_robin = 1
"""


def find_binary():
    return shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")


@contextmanager
def run_pgbouncer(server_port, pool_size=8):
    """Run PgBouncer in front of `server_port`, and yield its port."""
    directory, port = create_temp_directory("flowq-pgbouncer-"), find_free_port()
    (directory / "ini").write_text(
        _CONFIGURATION.format(server_port=server_port, port=port, pool_size=pool_size)
    )
    process = subprocess.Popen(
        [find_binary(), "--quiet", directory / "ini"], cwd=directory, **get_unprivileged_user()
    )
    try:
        wait_until(lambda: _is_port_open(port), message="PgBouncer did not start.")
        yield port
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(directory)


def _is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
