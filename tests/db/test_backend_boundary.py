"""Only `db/backends` may distinguish dialects. import-linter checks the imports, and these tests the rest."""

import ast
from pathlib import Path
from unittest import mock

import pytest
from django.core.exceptions import ImproperlyConfigured

import django_flowq
from django_flowq.db import database

PACKAGE_DIRECTORY = Path(django_flowq.__file__).parent
EXEMPT_PATHS = ("db/backends/", "migrations/", "models/fields.py")
DIALECT_NAMES = {"vendor", "is_postgresql", "as_postgresql", "as_sqlite", "postgresql", "sqlite", "sqlite3"}


def find_dialect_names(source):
    """Return the DIALECT_NAMES that `source` uses as an identifier or as a whole string."""
    names = {
        value
        for node in ast.walk(ast.parse(source))
        for _, value in ast.iter_fields(node)
        if isinstance(value, str)
    }
    return names & DIALECT_NAMES


@pytest.mark.parametrize("source", ["connection.vendor", "getattr(connection, 'vendor')", "import sqlite3"])
def test_find_dialect_names_detects_use(source):
    assert find_dialect_names(source)


def test_source_outside_backends_names_no_dialect():
    violations = {
        relative_path: names
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if not (relative_path := path.relative_to(PACKAGE_DIRECTORY).as_posix()).startswith(EXEMPT_PATHS)
        and (names := find_dialect_names(path.read_text()))
    }
    assert violations == {}


def test_get_backend_with_unknown_vendor_raises():
    connection = mock.Mock(vendor="mysql", display_name="MySQL")
    with (
        mock.patch.object(database, "connections", {"legacy": connection}),
        pytest.raises(ImproperlyConfigured, match="'legacy' is MySQL"),
    ):
        database.get_backend("legacy")
