"""The interface of `Backend.diagnostics`: the database's health, as `flowq doctor` reports it."""

from abc import ABC, abstractmethod
from typing import NamedTuple


class Snapshot(NamedTuple):
    """A snapshot that prevents the removal of dead rows. It omits the query text, which may hold secrets."""

    owner: str
    age_seconds: float | None
    age_transactions: int
    remedy: str


class TableStatistics(NamedTuple):
    """The database's own estimates for one table."""

    name: str
    live_rows: int
    dead_rows: int
    total_bytes: int
    unused_bytes: int
    has_autovacuum: bool
    shrink_sql: str


class DialectCheck(NamedTuple):
    """A check that only one dialect has. Each of `warnings` is a message and its advice."""

    name: str
    success_message: str
    warnings: list[tuple[str, str]]


class Diagnostics(ABC):
    @abstractmethod
    def get_table_statistics(self) -> list[TableStatistics]: ...

    def is_activity_hidden(self) -> bool:
        """Whether this role lacks a privilege that `get_old_snapshots` requires."""
        return False

    def get_old_snapshots(self, max_age_seconds: float) -> list[Snapshot]:
        return []

    def get_log_size(self) -> int:
        """Return the bytes of write-ahead log that an old reader can prevent from being reused."""
        return 0

    def probe_notifications(self) -> str | None:
        """Send a notification to a new listener. Return the reason if it should arrive and does not."""
        return None

    def run_dialect_checks(self) -> list[DialectCheck]:
        return []
