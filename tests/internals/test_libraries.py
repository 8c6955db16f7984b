"""The undocumented library behaviour that `django_flowq.internals` relies on."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from asgiref.sync import SyncToAsync, sync_to_async
from django.db import connection, connections, transaction
from django.db.models.signals import post_delete

from django_flowq.internals import asgiref as asgiref_internals
from django_flowq.internals import django as django_internals
from django_flowq.internals import psycopg as psycopg_internals
from tests.app.models import Entry
from tests.support.waiting import wait_until


def test_delete_rows_with_receiver_runs_one_statement_and_sends_no_signal(db, django_assert_num_queries):
    Entry.objects.bulk_create(Entry(label=label) for label in "aab")
    deleted = []

    def record_deletion(instance, **_):
        deleted.append(instance)

    post_delete.connect(record_deletion, sender=Entry)
    try:
        with django_assert_num_queries(1):
            row_count = django_internals.delete_rows(Entry.objects.filter(label="a"))
    finally:
        post_delete.disconnect(record_deletion, sender=Entry)
    assert (row_count, deleted, Entry.objects.get().label) == (2, [], "b")


def test_create_test_atomic_is_counted_and_allows_durable_block(transactional_db):
    assert django_internals.get_atomic_depth(connection) == 0
    with django_internals.create_test_atomic(connection.alias):
        assert not django_internals.is_in_non_test_atomic(connection)
        with transaction.atomic(durable=True):
            assert django_internals.is_in_non_test_atomic(connection)
            assert django_internals.get_atomic_depth(connection) == 2


def test_discard_commit_callbacks_keeps_earlier_callbacks(db):
    transaction.on_commit(list)
    with django_internals.discard_commit_callbacks(connection):
        transaction.on_commit(dict)
        assert list(django_internals.get_commit_callbacks(connection)) == [list, dict]
    assert list(django_internals.get_commit_callbacks(connection)) == [list]


def test_connection_hooks_see_creation_connect_and_iterator(transactional_db, monkeypatch):
    events = []

    def connect_driver(_connection, connect, params):
        events.append("connect")
        return connect(params)

    def attach_hooks(new_connection):
        events.append("create")
        django_internals.wrap_driver_connect(new_connection, connect_driver)
        django_internals.observe_chunked_cursors(new_connection, lambda _: events.append("iterate"))

    def iterate_entries():
        with closing(connections["default"]):
            list(Entry.objects.iterator())

    # Restores the method after the test.
    monkeypatch.setattr(connections, "create_connection", connections.create_connection)
    django_internals.observe_new_connections(attach_hooks)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(iterate_entries).result()
    assert events == ["create", "connect", "iterate"]


@pytest.mark.postgres
def test_set_postgresql_version_is_read_without_connecting(db):
    new_connection = connections.create_connection("default")
    django_internals.set_postgresql_version(new_connection, 990001)
    assert (new_connection.get_database_version(), new_connection.connection) == ((99, 1), None)


@pytest.mark.once
def test_set_thread_sensitive_executor_receives_sync_to_async_calls(monkeypatch):
    # Restores the attribute after the test.
    monkeypatch.setattr(SyncToAsync, "single_thread_executor", None)
    with ThreadPoolExecutor(1, "replacement") as executor, ThreadPoolExecutor(1) as loop_thread:
        asgiref_internals.set_thread_sensitive_executor(executor)
        thread = loop_thread.submit(asyncio.run, sync_to_async(threading.current_thread)()).result()
    assert thread.name.startswith("replacement")


@pytest.mark.postgres
def test_libpq_calls_receive_notification_ping_reply_and_disconnection(transactional_db):
    with closing(
        connection.Database.connect(**connection.get_connection_params(), autocommit=True)
    ) as listener:

        def poll(pop):
            psycopg_internals.read_input(listener)
            return pop(listener)

        listener.execute("LISTEN news")
        connection.cursor().execute("NOTIFY news, 'first'")
        payloads = []
        wait_until(lambda: payloads.extend(poll(psycopg_internals.pop_notifications)) or payloads)
        assert payloads == ["first"]

        psycopg_internals.send_ping(listener)
        wait_until(lambda: poll(psycopg_internals.pop_ping_reply))

        connection.cursor().execute("SELECT pg_terminate_backend(%s, 30000)", [listener.info.backend_pid])
        with pytest.raises(listener.OperationalError):
            wait_until(lambda: psycopg_internals.read_input(listener))
