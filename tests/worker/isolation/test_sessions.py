"""No job sees the database session, Django connection or context of another."""

import shutil
import subprocess
from contextlib import ExitStack

import pytest
import redis

from django_flowq import Job
from django_flowq.db.backends.postgresql import prepared, session_state
from tests.app.models import Entry
from tests.support.pgbouncer import run_pgbouncer
from tests.support.processes import get_headless_apps
from tests.support.waiting import wait_until
from tests.worker.isolation import tasks
from tests.worker.support import build_databases, wait_for_all_jobs

BACKEND_PID = "SELECT pg_backend_pid()"


@pytest.fixture
def start_project_worker(start_worker):
    apps = [*get_headless_apps()["INSTALLED_APPS"], "tests.worker.isolation.receivers.ReceiversConfig"]
    return lambda *flags, **overrides: start_worker(
        "--concurrency", 1, *flags, INSTALLED_APPS=apps, **overrides
    )


def get_result(job):
    job = job.wait(30)
    assert job.status == "completed", job.error
    return job.result


def assert_sync_jobs_are_isolated(close=True):
    expected = get_result(tasks.read_state.enqueue())
    assert str(expected["setup"]) == "77"
    for task, arguments in (
        (tasks.change_attributes, ()),
        (tasks.change_state, ()),
        (tasks.change_state, (close,)),
        (tasks.change_state_atomically, ()),
        (tasks.change_state_in_batch, (1,)),
    ):
        get_result(task.enqueue(*arguments))
        assert get_result(tasks.read_state.enqueue()) == expected, task.name
    return expected


def assert_async_jobs_are_isolated(expected, barrier):
    changing = tasks.achange_state.enqueue(barrier)
    barrier.wait_for_arrivals()
    assert get_result(tasks.aread_state.enqueue()) == expected
    barrier.open()
    before, after = get_result(changing)
    assert before == after and (after["tables"], after["attribute"]) == (1, "acme")
    assert get_result(tasks.aread_state.enqueue()) == expected


@pytest.mark.long
def test_run_after_state_changes_starts_with_project_setup(start_project_worker, create_barrier):
    start_project_worker()
    expected = assert_sync_jobs_are_isolated()
    assert_async_jobs_are_isolated(expected, create_barrier())

    get_result(tasks.achange_state_after_return.enqueue(background := create_barrier()))
    reading = tasks.aread_state_after.enqueue(barrier := create_barrier())
    barrier.wait_for_arrivals()
    background.open()
    wait_until(lambda: "changed" in background.messages)
    barrier.open()
    assert get_result(reading) == expected

    for _ in range(2):
        get_result(tasks.read_state.using(tenant="receiver").enqueue())
    wait_until(lambda: Entry.objects.filter(label="receiver").count() == 2)
    assert [entry.data for entry in Entry.objects.filter(label="receiver")] == [expected] * 2


@pytest.mark.postgres
@pytest.mark.parametrize("pool", [False, True])
def test_run_with_row_level_security_reads_no_other_tenant(server, start_project_worker, barrier, pool):
    role = f"member_{pool}".lower()
    tasks.fetch_value(
        f"CREATE ROLE {role} LOGIN; CREATE TABLE invoice_{role} AS SELECT 'acme' AS tenant; "
        f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}; "
        f"GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {role}; "
        f"ALTER TABLE invoice_{role} ENABLE ROW LEVEL SECURITY; "
        f"CREATE POLICY own ON invoice_{role} USING (tenant = current_setting('app.tenant', true))"
    )
    # Django's pool cannot connect with assume_role.
    user, options = (role, {"pool": True}) if pool else ("postgres", {"assume_role": role})
    options["options"] = "-c search_path=public"
    start_project_worker(DATABASES=build_databases(USER=user, OPTIONS=options))
    count = f"SELECT count(*) FROM invoice_{role}"

    for task in (tasks.run_statements, tasks.run_statements_atomically, tasks.arun_statements):
        assert get_result(task.enqueue(["SET app.tenant = 'acme'", count])) == 1
        assert get_result(task.enqueue([count])) == 0
    get_result(tasks.run_statements.enqueue(["LISTEN news"]))
    expected = assert_sync_jobs_are_isolated()
    assert (expected["role"], expected["search_path"], expected["channels"]) == (role, "public", 0)
    assert_async_jobs_are_isolated(expected, barrier)


@pytest.mark.postgres
@pytest.mark.needs("pgbouncer")
def test_run_behind_pgbouncer_resets_state_and_keeps_setup(server, start_project_worker):
    with run_pgbouncer(server.port, pool_size=1) as port:
        start_project_worker(DATABASES=build_databases(PORT=port))
        assert_sync_jobs_are_isolated(close=False)


@pytest.mark.postgres
def test_run_after_function_or_trigger_sets_state_sees_none(server, start_worker):
    tasks.fetch_value(
        "CREATE FUNCTION choose() RETURNS text RETURN set_config('app.tenant', 'acme', false); "
        "CREATE FUNCTION on_write() RETURNS trigger LANGUAGE plpgsql "
        "AS 'BEGIN PERFORM choose(); RETURN NEW; END'; "
        "CREATE TABLE chosen AS SELECT 1 AS id"
    )
    read = "SELECT current_setting('app.tenant')"
    for preparation, statement in (
        ("SELECT 1", "SELECT id, choose() FROM chosen"),
        (
            "CREATE TRIGGER own BEFORE UPDATE ON chosen EXECUTE FUNCTION on_write()",
            "UPDATE chosen SET id = 2",
        ),
    ):
        tasks.fetch_value(preparation)
        worker = start_worker("--concurrency", 1)
        assert get_result(tasks.run_statements.enqueue([statement, read])) == "acme"
        get_result(tasks.run_statements.enqueue([statement]))
        assert get_result(tasks.run_statements.enqueue([read])) == ""
        worker.stop()
    tasks.fetch_value("DROP TABLE chosen")


@pytest.mark.postgres
def test_run_reuses_connection_and_survives_deallocation(start_project_worker, create_barrier):
    start_project_worker()
    atomic = tasks.run_statements_atomically
    pid = get_result(atomic.enqueue([BACKEND_PID]))
    get_result(tasks.change_state.enqueue())
    get_result(tasks.run_statements.enqueue(["DISCARD ALL"]))
    assert get_result(job := atomic.enqueue([BACKEND_PID])) == pid and job.attempts.count() == 1
    assert get_result(atomic.enqueue(["DEALLOCATE ALL", BACKEND_PID])) == pid
    wait_until(lambda: Entry.objects.count() == 3)

    barrier = create_barrier()
    stateless = [tasks.arun_statements.enqueue([BACKEND_PID] * 2, barrier) for _ in range(20)]
    barrier.wait_for_arrivals(20)
    barrier.open()
    assert len(set(map(get_result, stateless))) == 1

    barrier, locking = create_barrier(), ["SELECT pg_advisory_lock(1)", "SELECT 1"]
    contenders = [tasks.arun_statements.enqueue(locking, barrier) for _ in range(2)]
    wait_until(lambda: tasks.fetch_value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
    assert get_result(tasks.arun_statements.enqueue(["SELECT 2"])) == 2
    barrier.open()
    assert list(map(get_result, contenders)) == [1, 1]


def test_aiterator_beside_other_jobs_keeps_its_cursor(start_project_worker, create_barrier):
    Entry.objects.bulk_create(Entry(label=label) for label in "abc")
    start_project_worker()
    iterating = tasks.aiterate_entries.enqueue(barrier := create_barrier())
    barrier.wait_for_arrivals()
    (opened := create_barrier()).open()
    get_result(tasks.achange_state.enqueue(opened))
    barrier.open()
    assert get_result(iterating) == ["a", "b", "c"]


@pytest.mark.postgres
def test_run_with_django_tenants_starts_in_public_schema(server, start_project_worker, barrier):
    entry = Entry.objects.create(label="public")
    for name in ("red", "blue"):
        tasks.fetch_value(
            f"CREATE SCHEMA {name}; CREATE TABLE {name}.app_entry AS TABLE app_entry; "
            f"UPDATE {name}.app_entry SET label = '{name}'"
        )
    start_project_worker(
        DATABASES=build_databases(ENGINE="django_tenants.postgresql_backend"), TENANT_LIMIT_SET_CALLS=True
    )

    get_result(tasks.set_schema.enqueue("red"))
    assert get_result(tasks.get_label.enqueue(entry)) == "public"

    jobs = [tasks.aget_label_in_schema.enqueue(name, barrier) for name in ("red", "blue", "public")]
    barrier.wait_for_arrivals(3)
    barrier.open()
    labels, pids = zip(*map(get_result, jobs), strict=True)
    assert (labels, len(set(pids))) == (("red", "blue", "public"), 1)


@pytest.mark.long
@pytest.mark.once
@pytest.mark.needs("redis-server")
def test_async_jobs_with_redis_cache_share_one_client(start_project_worker, tmp_path):
    path = tmp_path / "redis.sock"
    command = [shutil.which("redis-server"), "--port", "0", "--unixsocket", path, "--save", ""]
    with ExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL)).kill)
        wait_until(path.exists)
        tasks.aset_cache_key.enqueue_many({"number": number} for number in range(1000))
        backend = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": f"unix://{path}"}
        start_project_worker(CACHES={"default": backend})
        wait_for_all_jobs()

        client = stack.enter_context(redis.Redis(unix_socket_path=str(path)))
        assert client.dbsize() == Job.objects.filter(status="completed").count() == 1000
        assert client.info()["total_connections_received"] == 2


@pytest.mark.once
@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("/* label */ set role reader", True),
        ("SELECT set_config('app.tenant', %s, false)", True),
        ("SELECT choose_tenant(%s)", True),
        ('SELECT * FROM "choose_tenant"(%s)', True),
        ("SELECT pg_try_advisory_lock(id) FROM app_entry", True),
        ("SELECT 1; LISTEN news", True),
        ("SELECT id INTO TEMP copied FROM app_entry", True),
        ('SELECT COUNT(*) AS "__count" FROM "app_entry"', False),
        ('/* label */ UPDATE "app_entry" SET "label" = %s', False),
        ("SELECT pg_advisory_xact_lock(1, 2), set_config('jit', 'off', true)", False),
        (prepared.StatelessSQL("PREPARE flowq_1 AS INSERT INTO flowq_job VALUES ($1)"), False),
    ],
)
def test_is_stateful_for_statement_matches_its_effect(sql, expected):
    assert session_state.is_stateful(sql) is expected
