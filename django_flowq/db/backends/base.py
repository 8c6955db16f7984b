"""`Backend`: everything that differs between SQL dialects. Callers use `database.get_backend()`.

A dialect implements the abstract methods, and overrides a default where it has the feature.
tests/db/test_backend_contract.py is the contract. Methods act on flowq's alias unless they take a
`connection`. A `placeholder` is `%s` or `%(name)s`.
"""

# ruff: noqa: B027 (an empty method is the default for a dialect that lacks the feature)

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar

from django_flowq.db import database
from django_flowq.db.notifications import Listener
from django_flowq.models import WorkerProcess

if TYPE_CHECKING:
    from django.core.checks import CheckMessage
    from django.db import DatabaseError
    from django.db.models import Index, Model

    from django_flowq.db.backends.base_sessions import SessionBackend
    from django_flowq.db.diagnostics import Diagnostics
    from django_flowq.db.queries.finalize import Transition
    from django_flowq.db.queries.insert import Write
    from django_flowq.db.queries.workflow_rows import Row
    from django_flowq.db.records import ClaimedJob, LeaseOwner


class Backend(ABC):
    # Capabilities

    has_global_write_lock: ClassVar[bool]
    """One lock serializes all writers, even those that change no row. There are no row locks."""
    has_server_clock: ClassVar[bool]
    """The database has its own clock, which takes a round trip to read. Otherwise it uses this process's."""
    has_server_sessions: ClassVar[bool] = False
    """A transaction can outlive its client process, until `terminate_sessions` ends it."""
    has_notifications: ClassVar[bool] = False
    """`notify` reaches listeners in other processes. Otherwise they poll `get_data_version`."""
    has_dead_index_entries: ClassVar[bool] = False
    """Claimed jobs stay in the index until a vacuum, so a claim gains by resuming after a cursor."""
    supports_combined_writes: ClassVar[bool] = False
    """`insert_with_writes` is implemented."""
    supports_copy: ClassVar[bool] = False
    """`copy_rows` is implemented."""

    sessions: SessionBackend
    diagnostics: Diagnostics

    # Configuration

    def apply_default_options(self, connection: Any) -> None:
        """Add the OPTIONS that flowq needs to the settings of `connection`, unless the project sets them."""

    def check_driver(self, connection: Any) -> list[CheckMessage]:
        """Return the system check errors for the driver of `connection`."""
        return []

    def is_in_memory(self, connection: Any) -> bool:
        """Whether the database exists only in this process, so that a worker process cannot open it."""
        return False

    def share_test_databases(self) -> AbstractContextManager[None]:
        """Make this dialect's in-memory test databases accessible to other processes, within the block."""
        return nullcontext()

    def add_index(self, schema_editor: Any, model: type[Model], index: Index) -> None:
        """Create `index` outside a transaction, replacing what an interrupted migration left of it."""
        schema_editor.execute(f"DROP INDEX IF EXISTS {schema_editor.quote_name(index.name)}")
        schema_editor.add_index(model, index)

    # Parameters

    def adapt_values(self, values: Iterable[Any], connection: Any) -> tuple[Any, ...]:
        """Convert Python values to parameters of a raw statement."""
        return tuple(values)

    @abstractmethod
    def encode_list(self, values: Iterable[Any]) -> str:
        """Encode UUIDs, integers or strings as the one parameter of `build_in_sql` or `build_list_sql`."""

    # SQL fragments

    row_locator: ClassVar[str] = "id"
    """The column that most cheaply finds a job which the same statement has locked with SKIP LOCKED."""
    key_share_lock_sql: ClassVar[str] = ""
    """The clause for a row lock that conflicts with FOR UPDATE, but not with `build_row_lock_sql`."""

    @abstractmethod
    def build_in_sql(self, column: str, placeholder: str, sql_type: str) -> str:
        """Return the condition that `column` is in an `encode_list` parameter of `sql_type` values."""

    @abstractmethod
    def build_list_sql(self, placeholder: str) -> str:
        """Return a FROM item `given` whose column `value` holds each string of an `encode_list` parameter."""

    @abstractmethod
    def build_json_rows_sql(self, sql_types: Iterable[str]) -> str:
        """Return a SELECT of the rows in `%s`, a JSON array of arrays. ON CONFLICT may follow it."""

    @abstractmethod
    def build_now_sql(self, params: dict[str, Any]) -> str:
        """Return an expression for `clock.now()`. It may add an entry to `params`."""

    @abstractmethod
    def build_epoch_sql(self, timestamp: str) -> str:
        """Return `timestamp` as seconds since 1970, which is cheaper to fetch than a datetime."""

    @abstractmethod
    def build_hour_sql(self, timestamp: str) -> str:
        """Return `timestamp` truncated to the hour."""

    def build_byte_length_sql(self, text: str) -> str:
        """Return the length of `text` in bytes. octet_length() reads only the header of a stored value."""
        return f"octet_length({text})"

    @abstractmethod
    def build_hex_sql(self, uuid: str) -> str:
        """Return `uuid` as 32 hexadecimal digits."""

    @abstractmethod
    def build_row_lock_sql(self, skip_locked: bool = False) -> str:
        """Return the clause with which a SELECT locks its rows for an update."""

    @abstractmethod
    def build_limit_sql(self, ordered_query: str, limit: int | str) -> str:
        """Return a query for the first `limit` rows, read in index order. `limit` may be a placeholder."""

    @abstractmethod
    def build_in_query_sql(self, column: str, query: str) -> str:
        """Return the condition that `column` is in the result of `query`, which runs exactly once."""

    @abstractmethod
    def build_lateral_lock_sql(self, source: str, id_query: str) -> str:
        """Return a query that runs `id_query` for each row of `source`, and selects the job ids as text.

        It locks those jobs, and skips any that another transaction has locked.
        """

    @abstractmethod
    def build_quota_selection_sql(self, placeholder: str, job_queries: Iterable[str], size_sql: str) -> str:
        """Return a query for the `locator` and `size` of the first jobs of several tenants. LIMIT may follow.

        `placeholder` is a JSON array of [tenant, job count], in the order of the result. Each of
        `job_queries` is the FROM, WHERE and ORDER BY (`run_after`, `id`) of the jobs of `quota.tenant`. The
        query locks the jobs, and skips any that another transaction has locked.
        """

    @abstractmethod
    def build_job_sample_sql(self) -> tuple[str, float]:
        """Return a FROM item for a bounded, repeatable sample of flowq_job, and the weight of each row."""

    # Statements

    @abstractmethod
    def read_clock(self) -> datetime:
        """Return the database's current time in UTC, plus `clock.offset`."""

    def fetch_prepared(self, sql: str, params: dict[str, Any]) -> list[Any]:
        """Return the rows of a statement that runs often enough to be worth preparing."""
        return database.fetch_all(sql, params)

    def enable_prepared_statements(self) -> None:
        """Let `fetch_prepared` prepare statements. Only a worker process's sessions last long enough."""

    def is_statement_missing(self, error: DatabaseError) -> bool:
        """Whether `error` reports that other code deallocated a statement of `fetch_prepared`."""
        return False

    def insert_with_writes(
        self, connection: Any, sql: str, params: list[Any], writes: Sequence[Write], wakeup: str | None
    ) -> list[Any]:
        """Run an INSERT ... RETURNING, `writes` and a notification on WAKE_CHANNEL as one statement."""
        raise NotImplementedError

    def copy_rows(self, connection: Any, target: str, rows: Iterable[tuple[Any, ...]]) -> None:
        """Bulk load `rows` into `target`, a table with a column list. A key conflict raises."""
        raise NotImplementedError

    @abstractmethod
    def update_column(
        self, model: type[Model], column: str, value_by_key: Mapping[Any, Any], **shared_values: Any
    ) -> None:
        """Set `column` to a different value in each row, by primary key, and `shared_values` in all."""

    @abstractmethod
    def write_outcomes(
        self, owner: LeaseOwner, transition: Transition, jobs: list[ClaimedJob]
    ) -> list[tuple[int, bool]]:
        """Atomically apply `transition` to those of `jobs` that `owner` owns, and insert their attempts.

        Return the 1-based position in `jobs` and the `watched` column of each updated job.
        """

    @abstractmethod
    def write_rows(
        self, new_rows: Sequence[Row], changes: Mapping[Row, dict[str, Any]], defer_write: bool
    ) -> list[Write]:
        """Insert and update workflows and steps. Each value of `changes` has the row's `id` first.

        With `defer_write`, the backend may return the writes unexecuted, for `insert_with_writes`.
        """

    @abstractmethod
    def insert_row_if_unique(self, row: Row) -> bool:
        """Insert `row`. Return False if it conflicts with a stored row on a unique key."""

    # Transactions and locks. The defaults suit a dialect with a global write lock.

    @abstractmethod
    def begin_transaction(self, connection: Any) -> AbstractContextManager[None]:
        """Open an outermost atomic block that may read and then write."""

    def use_read_committed(self, connection: Any) -> AbstractContextManager[None]:
        """Make a transaction that begins within the block run at READ COMMITTED."""
        return nullcontext()

    def skip_if_contended(self) -> AbstractContextManager[None]:
        """Open a savepoint that rolls back silently if another transaction holds a key that it writes."""
        return database.atomic(savepoint=True)

    def acquire_locks(self, names: Iterable[str], prefer_indexes: bool = False) -> None:
        """Wait for the named locks, which last until the transaction ends.

        With `prefer_indexes`, an outermost transaction also plans its statements to follow the indexes.
        """

    def try_acquire_lock(self, name: str) -> bool:
        """Like `acquire_locks`, but return False instead of waiting."""
        return True

    def is_lock_timeout(self, error: BaseException) -> bool:
        """Whether `error` reports that `database.lock_timeout` expired."""
        return False

    # Leases

    def extend_leases(self, owner_ids: Collection[int], expires_at: datetime) -> None:
        database.get_queryset(WorkerProcess).filter(id__in=owner_ids).update(expires_at=expires_at)

    def load_lease_expiries(self, leases: list[WorkerProcess]) -> None:
        """Set `expires_at` on each of `leases`, if `extend_leases` stores it outside the table."""

    def delete_lease_expiry(self, owner_id: int) -> None:
        """Delete whatever `extend_leases` stored outside the table."""

    def tag_session(self, connection: Any, tag: str) -> None:
        """Mark the session that `connection` has just opened, so that `terminate_sessions` finds it."""

    def terminate_sessions(self, connection: Any, tag: str) -> tuple[int, list[str]]:
        """End the open transactions of the sessions marked with `tag`.

        Return the number of sessions signalled, and a description of each refusal by the server.
        """
        return 0, []

    # Notifications

    def notify(self, channel: str, messages: Iterable[str]) -> None:
        """Send single-line `messages` to the listeners of `channel`. Call it after the commit."""

    def create_listener(self, channel: str, timeout: float) -> Listener:
        """Return a listener that reconnects if its server does not respond for `timeout` seconds."""
        return Listener()

    def get_data_version(self) -> int | None:
        """Return a number that changes when another connection commits, or None if there is none."""
        return None
