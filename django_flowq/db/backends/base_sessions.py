"""The interface for managing the sessions of one database vendor. It is `Backend.sessions`.

It is a separate class, because it applies to every alias in DATABASES: a handler may use a database
of a vendor that cannot hold the queue. Such an alias gets the defaults of `SessionBackend`.

A `connection` is Django's object. A `driver_connection` is the DB-API connection inside it, which is one
session on the server.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from time import monotonic
from typing import Any, ClassVar


class ReusableSession(ABC):
    """A driver connection that serves one job after another. `db.session_reuse` manages its life cycle."""

    DRIVER_OPTIONS: ClassVar[tuple[str, ...]]
    """Attributes of the driver connection. A session is not reused after a job has changed one."""

    def __init__(self, connection: Any, driver_connection: Any) -> None:
        self.driver_connection = driver_connection
        self.idle_since = self.opened_at = monotonic()
        # Whether closing it frees a connection on a server.
        self.can_expire = False
        # Whether the job may rely on state in the session. Reliable only while there is a state callback.
        self.has_state = False
        self._on_state: Callable[[], None] | None = None
        self._is_set_up = False
        self._initial_options: list[Any] = []

    def begin_setup(self, connection: Any, on_state: Callable[[], None] | None) -> None:
        """Assign the session to `connection`, whose `connect()` is running. See `record_state`."""
        self._is_set_up, self._on_state = False, on_state

    def finish_setup(self, connection: Any) -> None:
        """Attribute later statements to the job, because the `connection_created` receivers have run."""
        self._is_set_up = True
        self._initial_options = self._initial_options or self._get_driver_options()

    def record_state(self) -> None:
        """Record that the job has created session state, and call the `on_state` callback."""
        self.has_state = True
        if self._on_state:
            self._on_state()

    def reset(self, connection: Any) -> bool:
        """Remove the job's state. Return whether another job may use this session."""
        self.has_state, self._on_state = False, None
        return (
            self._is_set_up
            and self._initial_options == self._get_driver_options()
            and self._reset_state(connection)
        )

    def is_alive(self) -> bool:
        """Whether this idle session can still execute statements."""
        return True

    def close(self) -> None:
        with suppress(Exception):
            self.driver_connection.close()

    @abstractmethod
    def _reset_state(self, connection: Any) -> bool:
        """The vendor's part of `reset`."""

    def _get_driver_options(self) -> list[Any]:
        return [getattr(self.driver_connection, name) for name in self.DRIVER_OPTIONS]


class SessionBackend:
    """Operations on the connections of one vendor, with defaults for an unknown vendor."""

    reusable_session_class: ClassVar[type[ReusableSession] | None] = None
    """None if sessions cannot be reused, so that each job connects again."""

    has_connection_limit: ClassVar[bool] = False
    """Whether `is_connection_limit_error` can be true."""

    def configure_for_worker(self, connection: Any) -> None:
        """Adjust the settings of `connection`'s alias as a worker process starts."""

    def configure_pool_reset(self, connection: Any) -> None:
        """Make Django's pool for `connection`'s alias reset each session that is returned to it."""

    def build_dedicated_options(
        self, options: dict[str, Any], timeout: float, holds_queue: bool
    ) -> dict[str, Any]:
        """Return the OPTIONS for a worker's own thread, whose operations must end in `timeout` seconds."""
        return options

    def prepare_reuse(self, connection: Any, session: ReusableSession) -> None:
        """Give the new `connection` what Django would otherwise open another session to find out."""

    def get_pool_size(self, connection: Any) -> int | None:
        """Return the maximum size of Django's pool for `connection`'s alias, or None without a pool."""
        return None

    def uses_snapshot_isolation(self, connection: Any) -> bool:
        """Whether the project's transactions run above READ COMMITTED, by OPTIONS or the server's default."""
        return False

    def has_server_started_within(self, connection: Any, duration: timedelta) -> bool:
        return False

    def is_in_transaction(self, connection: Any) -> bool:
        """Whether the driver has a transaction open, even one that Django did not begin."""
        return False

    def is_transaction_aborted(self, connection: Any) -> bool:
        """Whether the server rejects every statement until the open transaction is rolled back."""
        return False

    def cancel_query(self, connection: Any) -> None:
        """Interrupt the statement that another thread is executing on `connection`, if there is one."""

    def is_session_error(self, error: BaseException) -> bool:
        """Whether `error` means that the session has ended, or that its server has become read-only."""
        return False

    def is_contention_error(self, error: BaseException) -> bool:
        """Whether the statement only lost a race for a lock, so that a retry can succeed."""
        return False

    def is_connection_limit_error(self, error: BaseException) -> bool:
        """Whether the server refused a connection because it has too many."""
        return False
