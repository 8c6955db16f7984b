"""`SQLiteBackend.share_test_databases`: moves in-memory test databases to files, for worker processes.

Django's parallel test runner keeps them in memory even when TEST has a NAME.
"""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from django.db import connections

_TEST_NAME_PREFIX = "file:memorydb_"

_moved_databases = ExitStack()
_open_block_count = 0


@contextmanager
def move_to_files() -> Iterator[None]:
    """Each database returns to memory, with its changes, when the last of overlapping blocks ends."""
    global _open_block_count
    _open_block_count += 1
    try:
        for connection in connections.all(initialized_only=True):
            is_in_memory = str(connection.settings_dict["NAME"]).startswith(_TEST_NAME_PREFIX)
            # An open transaction, such as a TestCase's, cannot move.
            if is_in_memory and connection.connection and not connection.in_atomic_block:
                _moved_databases.enter_context(_move_to_file(connection))
        yield
    finally:
        _open_block_count -= 1
        if not _open_block_count:
            _moved_databases.close()


@contextmanager
def _move_to_file(connection: Any) -> Iterator[None]:
    memory_name, memory_connection = connection.settings_dict["NAME"], connection.connection
    with tempfile.TemporaryDirectory(prefix="flowq-") as directory:
        path = str(Path(directory, "test.sqlite3"))
        with closing(sqlite3.connect(path)) as file_connection:
            memory_connection.backup(file_connection)
        # Mutated, not replaced, because the connections of other threads share this dictionary.
        connection.settings_dict["NAME"], connection.connection = path, None
        try:
            yield
        finally:
            if connection.connection:
                connection.connection.close()
            connection.settings_dict["NAME"], connection.connection = memory_name, memory_connection
            with closing(sqlite3.connect(path)) as file_connection:
                file_connection.backup(memory_connection)
