"""Python values as PostgreSQL text, for the other modules of this package."""

from typing import Any

from django_flowq.db import clock, database


def encode_array(values: list[Any]) -> str:
    """Return an array literal, much faster than the driver builds one.

    Strings must have no control characters, whose JSON escapes an array literal does not interpret.
    """
    return "{" + database.encode_json(values)[1:-1] + "}"


def build_now_sql() -> str:
    """Return an expression for the server's time, or for the time that a test simulates."""
    return f"'{clock.get_local_time()}'::timestamptz" if clock.is_simulated() else "statement_timestamp()"


def build_timeout_sql(setting: str, seconds: float) -> str:
    """Return an expression that sets a timeout for one transaction, which is safe behind a pooler."""
    return f"set_config('{setting}', '{seconds * 1000:.0f}ms', true)"
