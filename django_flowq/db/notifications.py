"""Notification channels and the `Listener` interface, for workers, streams and `events`.

Notifications only reduce latency: every listener also polls. Send them with `Backend.notify`.
"""

import math

WAKE_CHANNEL = "flowq_wake"
MAINTENANCE_CHANNEL = "flowq_upkeep"
WATCH_CHANNEL = "flowq_watch"


class Listener:
    """Receives one channel and never raises. This base class, for polling dialects, receives nothing.

    Wait until `fileno()` is readable or `get_read_deadline()` has passed, then call `read_messages()`.
    """

    connect_count = 0
    """Increases whenever messages may have been missed."""

    def fileno(self) -> int | None:
        """Return the descriptor to wait on. There is none behind a pooler or during an outage."""
        return None

    def get_read_deadline(self) -> float:
        """Return the `time.monotonic()` at which a read is due, to reconnect or to detect a dead server."""
        return math.inf

    def read_messages(self) -> list[str]:
        return []

    def close(self) -> None:
        """Close the connection, if there is one."""
