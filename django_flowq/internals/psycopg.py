"""Non-blocking libpq calls on a psycopg connection, for the PostgreSQL backend.

psycopg exposes libpq as `Connection.pgconn`, but leaves the methods to libpq's documentation. Its own
methods all wait for the server's reply, which would block the caller on a connection that has gone silent.
"""

from typing import Any


def read_input(driver_connection: Any) -> None:
    """Read what the server has sent so far. Raise psycopg's OperationalError at the end of the stream."""
    driver_connection.pgconn.consume_input()


def pop_notifications(driver_connection: Any) -> list[str]:
    """Return the payloads of the notifications that `read_input` has read."""
    return [notification.extra.decode() for notification in iter(driver_connection.pgconn.notifies, None)]


def send_ping(driver_connection: Any) -> None:
    """Send a query without waiting. Send no other until `pop_ping_reply` returns True."""
    driver_connection.pgconn.send_query(b"SELECT")


def pop_ping_reply(driver_connection: Any) -> bool:
    """Return whether `read_input` has read the whole reply to `send_ping`, and discard that reply."""
    pgconn = driver_connection.pgconn
    while not pgconn.is_busy():
        if pgconn.get_result() is None:
            return True
    return False
