"""The lease methods of `SQLiteBackend`. A lease's expiry is the mtime of a file beside the database.

It is not a column, because any write can fail a request's transaction, and an atomic handler would block
the renewal.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from django_flowq.db import database
from django_flowq.models import WorkerProcess
from django_flowq.models.fields import to_project_datetime


def get_lease_directory() -> Path | None:
    """Return the directory of the lease files, or None for an in-memory database, which uses the column."""
    connection: Any = database.get_connection()
    if connection.is_in_memory_db():
        return None
    path = next(path for _, name, path in database.fetch_all("PRAGMA database_list") if name == "main")
    return Path(f"{path}-flowq")


def write_lease_files(directory: Path, owner_ids: Collection[int], expires_at: datetime) -> None:
    directory.mkdir(exist_ok=True)
    times = (expires_at.timestamp(), expires_at.timestamp())
    for owner_id in owner_ids:
        try:
            os.utime(directory / str(owner_id), times)
        except FileNotFoundError:
            # Created under another name, because a reader would take a new file's mtime for an expiry.
            (temporary_path := directory / f"{owner_id}.new").touch()
            os.utime(temporary_path, times)
            temporary_path.replace(directory / str(owner_id))


def load_lease_expiries(leases: list[WorkerProcess]) -> None:
    if directory := get_lease_directory():
        for lease in leases:
            with suppress(FileNotFoundError):
                mtime = (directory / str(lease.id)).stat().st_mtime
                lease.expires_at = to_project_datetime(datetime.fromtimestamp(mtime, UTC))


def delete_lease_expiry(owner_id: int) -> None:
    if directory := get_lease_directory():
        (directory / str(owner_id)).unlink(missing_ok=True)
