"""Observes or rewrites each statement of a psycopg connection, for session reuse and session tags.

An execute wrapper would miss COPY, callproc() and direct use of the driver, and the project could see it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

type Interceptor = Callable[[Any, Any], Any]


def set_interceptor(driver_connection: Any, name: str, interceptor: Interceptor) -> None:
    """Execute `interceptor(cursor, query)` instead of each `query`. It replaces an interceptor of `name`."""
    vars(driver_connection).setdefault("flowq_interceptors", {})[name] = interceptor
    for attribute in ("cursor_factory", "server_cursor_factory"):
        if not issubclass(cursor_class := getattr(driver_connection, attribute), _InterceptingCursor):
            setattr(driver_connection, attribute, _create_cursor_class(cursor_class))


class _InterceptingCursor:
    connection: Any

    def execute(self, query: Any, *args: Any, **options: Any) -> Any:
        return super().execute(self._intercept(query), *args, **options)  # type: ignore[misc]

    def executemany(self, query: Any, *args: Any, **options: Any) -> Any:
        return super().executemany(self._intercept(query), *args, **options)  # type: ignore[misc]

    def stream(self, query: Any, *args: Any, **options: Any) -> Any:
        return super().stream(self._intercept(query), *args, **options)  # type: ignore[misc]

    def copy(self, statement: Any, *args: Any, **options: Any) -> Any:
        return super().copy(self._intercept(statement), *args, **options)  # type: ignore[misc]

    def _intercept(self, query: Any) -> Any:
        for interceptor in self.connection.flowq_interceptors.values():
            query = interceptor(self, query)
        return query


@cache
def _create_cursor_class(cursor_class: type) -> type:
    return type(cursor_class.__name__, (_InterceptingCursor, cursor_class), {})
