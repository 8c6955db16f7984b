"""Classifies the statements that can leave state in a session, and resets it, for `PostgreSQLSession`."""

import re
from functools import lru_cache
from typing import Any

from django_flowq.db.backends.postgresql import prepared

# DISCARD ALL without its DEALLOCATE ALL and DISCARD PLANS, which would make every job plan again.
_RESET_COMMANDS = (
    "RESET SESSION AUTHORIZATION; RESET ROLE; RESET ALL; "
    "CLOSE ALL; UNLISTEN *; DISCARD TEMP; DISCARD SEQUENCES"
)
# UNLISTEN takes effect at the commit, so this query still finds the channels.
_RESET_QUERY = (
    "SELECT pg_listening_channels(), true UNION ALL "
    "SELECT name, false FROM pg_prepared_statements WHERE from_sql UNION ALL "
    "SELECT NULL, pg_advisory_unlock_all() IS NULL"
)
_STATEFUL_SQL = re.compile(
    r"""
    \A (?: /\*.*?\*/ | [\s(] )*+ (?:
        (?! SELECT | INSERT | UPDATE | DELETE | WITH | SAVEPOINT | RELEASE | ROLLBACK | SHOW | COPY )
        # A function that is called for its side effects, as by callproc().
        | SELECT \s+ (?: \* \s+ FROM \s+ )? (?! pg_ | set_config | now\b ) [\w."]+ \s* \( (?! .* \bFROM\b )
    )
    | ; \s* \S
    | set_config \s* \( (?! [^()]* , \s* true \s* \) )
    | advisory_lock
    | \bINTO \s+ TEMP
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
# A name before a parenthesis, other than that of an INSERT's table.
_CALLED_NAME = re.compile(r'(?<!INTO )(?<![\w".])([\w".]++)\s*\(')
# The keywords and built-in functions that the ORM writes before a parenthesis.
_STATELESS_NAMES = frozenset(
    re.findall(
        r"\w+",
        """ALL AND ANY ARRAY AS BY CONFLICT DISTINCT ELSE EXCEPT EXISTS FILTER FROM HAVING IN INTERSECT JOIN
        NOT ON OR OVER SELECT THEN UNION VALUES WHEN WHERE AVG CAST COALESCE COUNT DATE_TRUNC EXTRACT GREATEST
        LEAST LENGTH LOWER MAX MIN NOW NULLIF NUMERIC STATEMENT_TIMESTAMP SUM UNNEST UPPER VARCHAR""",
    )
)
_MAX_CLASSIFIED_LENGTH = 8_000


def is_stateful(sql: str) -> bool:
    """Whether `sql` is a kind of statement whose purpose is to create session state."""
    return not isinstance(sql, prepared.StatelessSQL) and bool(_STATEFUL_SQL.search(sql))


def needs_reset(sql: str) -> bool:
    """False only if `sql` cannot leave state: it reads or writes rows, and calls no function that could."""
    if isinstance(sql, prepared.StatelessSQL):
        return False
    return len(sql) > _MAX_CLASSIFIED_LENGTH or _can_leave_state(sql)


@lru_cache(maxsize=1024)
def _can_leave_state(sql: str) -> bool:
    return is_stateful(sql) or not _STATELESS_NAMES.issuperset(map(str.upper, _CALLED_NAME.findall(sql)))


def has_triggers(driver_connection: Any) -> bool:
    """Whether the database has triggers, through which any write could leave state."""
    return bool(
        driver_connection.execute(
            "SELECT FROM pg_trigger WHERE NOT tgisinternal LIMIT 1", prepare=False
        ).rowcount
    )


def build_reset_script(connection: Any, application_name: str | None = None) -> str:
    """Return the script for `reset_session`. It restores what `connect()` sets, to save round trips."""
    values = {
        "client_encoding": "UTF8",
        "TimeZone": connection.timezone_name,
        "role": connection.settings_dict["OPTIONS"].get("assume_role"),
        "application_name": application_name,
    }
    quote = connection.Database.sql.quote
    assignments = [f"SET {name} = {quote(value)}" for name, value in values.items() if value]
    return "; ".join([_RESET_COMMANDS, *assignments, _RESET_QUERY])


def reset_session(driver_connection: Any, script: str) -> bool:
    """Reset the session in one round trip. Return False if the session may still hold notifications."""
    with driver_connection.cursor() as cursor:
        rows = cursor.execute(script, prepare=False).set_result(-1).fetchall()
    statement_names = {name for name, is_channel in rows if name and not is_channel}
    for name in prepared.reconcile_statements(driver_connection, statement_names):
        driver_connection.execute('DEALLOCATE "{}"'.format(name.replace('"', '""')), prepare=False)
    return not any(is_channel for _, is_channel in rows)
