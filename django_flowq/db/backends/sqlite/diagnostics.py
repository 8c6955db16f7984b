"""`SQLiteBackend.diagnostics`: file sizes, the journal mode and known defects of the library."""

from pathlib import Path

from django_flowq.db import database
from django_flowq.db.diagnostics import Diagnostics, DialectCheck, TableStatistics

# The WAL-reset bug (https://sqlite.org/wal.html#walresetbug): its fix, and the backports to older branches.
_WAL_RESET_FIX = (3, 51, 3)
_WAL_RESET_BACKPORTS = ((3, 44, 6), (3, 50, 7))


class SQLiteDiagnostics(Diagnostics):
    def get_table_statistics(self) -> list[TableStatistics]:
        page_size, page_count, free_page_count = (
            database.fetch_all(f"PRAGMA {name}")[0][0]
            for name in ("page_size", "page_count", "freelist_count")
        )
        total_bytes, unused_bytes = page_count * page_size, free_page_count * page_size
        return [TableStatistics("the database", 0, 0, total_bytes, unused_bytes, True, "VACUUM")]

    def get_log_size(self) -> int:
        log_path = Path(f"{database.fetch_all('PRAGMA database_list')[0][2]}-wal")
        return log_path.stat().st_size if log_path.exists() else 0

    def run_dialect_checks(self) -> list[DialectCheck]:
        warnings = []
        if has_wal_reset_bug(version := database.get_connection().get_database_version()):
            message = (
                f"SQLite {'.'.join(map(str, version))} has the WAL-reset bug, "
                "a rare race between connections that corrupts a database in WAL mode."
            )
            advice = "Before using WAL, upgrade to 3.51.3 or later, or to the backport 3.50.7 or 3.44.6."
            warnings.append((message, advice))
        if (journal_mode := get_journal_mode()) not in ("wal", "memory"):
            message = f"journal_mode is {journal_mode}, so readers and the writer block each other."
            warnings.append((message, "Run once, in manage.py dbshell: PRAGMA journal_mode=WAL;"))
        return [DialectCheck("sqlite", "WAL is on, and its reset bug is fixed.", warnings)]


def get_journal_mode() -> str:
    return str(database.fetch_all("PRAGMA journal_mode")[0][0])


def has_wal_reset_bug(version: tuple[int, ...]) -> bool:
    """Whether concurrent writes and checkpoints can corrupt a WAL database in this `version`."""
    has_backport = any(version[:2] == fix[:2] and version >= fix for fix in _WAL_RESET_BACKPORTS)
    return version < _WAL_RESET_FIX and not has_backport
