"""A temporary Redis server, from the system's binary."""

import subprocess
from contextlib import contextmanager

from tests.support.processes import find_free_port


@contextmanager
def run_redis():
    """Yield the port, as text."""
    port = str(find_free_port())
    command = ["redis-server", "--port", port, "--bind", "127.0.0.1", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            yield port
        finally:
            server.terminate()
