"""The methods of `PostgreSQLBackend` that tag a worker process's sessions and end them. See `db.leases`."""

from functools import partial
from typing import Any

from django.db import DatabaseError, transaction

from django_flowq.db.backends.postgresql import interception, pooler

# The tag's open transactions. The function behind pg_stat_activity needs no privilege on that view.
# Of another user's session, a role may see only the name, backend_xid and backend_xmin.
# The comment is concatenated in SQL, so that these statements never match themselves.
_TAGGED_SESSIONS_SQL = """FROM pg_stat_get_activity(NULL)
    WHERE (xact_start IS NOT NULL OR backend_xid IS NOT NULL OR backend_xmin IS NOT NULL) AND (
        split_part(application_name, ' ', 1) = %(tag)s OR strpos(query, '/* ' || %(tag)s || ' */') > 0
    )"""
_LIST_SESSIONS_SQL = f"SELECT pid, pg_get_userbyid(usesysid) {_TAGGED_SESSIONS_SQL}"
_TERMINATE_SESSION_SQL = f"SELECT pg_terminate_backend(pid) {_TAGGED_SESSIONS_SQL} AND pid = %(pid)s"
_INSUFFICIENT_PRIVILEGE = "42501"


def tag_session(connection: Any, tag: str) -> None:
    """Prefix the session's application_name with `tag`. Behind a pooler, tag each statement instead.

    There the name would stay on the server connection, and be attributed to the next client that uses it.
    """
    # Django's pool reuses a connection many times, and may have reset it in between.
    driver_connection = connection.connection
    if pooler.is_pooled(connection):
        interception.set_interceptor(driver_connection, "tag", partial(_add_tag_comment, tag))
    elif not (name := driver_connection.info.parameter_status("application_name") or "").startswith(tag):
        with connection.wrap_database_errors, driver_connection.transaction():
            driver_connection.execute(
                "SELECT set_config('application_name', %s, false)", [f"{tag} {name}".strip()]
            )


def _add_tag_comment(tag: str, cursor: Any, query: Any) -> Any:
    text = query.as_string(cursor) if hasattr(query, "as_string") else query
    return f"/* {tag} */ {text}" if isinstance(text, str) else query


def terminate_sessions(connection: Any, tag: str) -> tuple[int, list[str]]:
    alias, params = connection.alias, {"tag": tag}
    if (rows := _fetch_with_each_role(connection, _LIST_SESSIONS_SQL, params)) is None:
        return 0, [f"on {alias!r} this user lacks EXECUTE on pg_stat_get_activity, so cannot find it."]
    user_by_pid = dict(rows)
    refusals = [
        f"on {alias!r} this user may not end backend {pid} of user {user!r}. Run SELECT "
        f"pg_terminate_backend({pid}) as that user, and GRANT pg_signal_backend to the workers' role."
        for pid, user in user_by_pid.items()
        if _fetch_with_each_role(connection, _TERMINATE_SESSION_SQL, params | {"pid": pid}) is None
    ]
    return len(user_by_pid) - len(refusals), refusals


def _fetch_with_each_role(connection: Any, sql: str, params: dict[str, Any]) -> list[Any] | None:
    """Return the rows of `sql` as the current role and as the login role, or None if both are refused.

    A session belongs to its login role, and either role may hold the privilege to end other users' sessions.
    """
    results = []
    for use_login_role in (False, True):
        try:
            with transaction.atomic(connection.alias), connection.cursor() as cursor:
                if use_login_role:
                    cursor.execute("SET LOCAL ROLE NONE")
                cursor.execute(sql, params)
                results.append(cursor.fetchall())
                # Restores the role, also inside a caller's transaction.
                transaction.set_rollback(True, connection.alias)
        except DatabaseError as error:
            if getattr(error.__cause__, "sqlstate", None) != _INSUFFICIENT_PRIVILEGE:
                raise
    return [row for rows in results for row in rows] if results else None
