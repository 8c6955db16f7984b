import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from django.db import connection, transaction
from websockets.exceptions import ConnectionClosed

from django_flowq import Flow
from django_flowq.api.callers import Caller
from django_flowq.api.streams import long_polls, subscription
from django_flowq.api.streams.subscription import State, Subscription
from django_flowq.events import watch
from django_flowq.jobs import remote_leases
from django_flowq.models import ApiKey, Job
from django_flowq.testing import drain
from tests.api import tasks
from tests.api.support import V1, Api, Server, build_auth_header, create_token, create_user, parse_event_data
from tests.support.waiting import wait_until

SERVER_SESSIONS = (
    "FROM pg_stat_activity WHERE application_name = 'flowq-test-server' AND datname = current_database()"
)


def execute_sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall()


def get_statuses(events):
    return [event["status"] for event in events]


def iterate_messages(websocket):
    for text in websocket:
        message = json.loads(text)
        assert message["event"] == "status"
        yield message["data"]


@pytest.fixture(params=["asgi", "wsgi", "websocket"])
def open_stream(request, transactional_db):
    """`open_stream("jobs/ID", key)` yields the data of each event, over SSE or a WebSocket."""
    if request.param == "wsgi":
        server = Server(request.getfixturevalue("live_server").url.removeprefix("http://"))
    else:
        server = request.getfixturevalue("server")

    @contextmanager
    def open_socket(path, key=None, token=""):
        with server.socket(
            path + (token and f"?token={token}"), **(build_auth_header(key) if key else {})
        ) as websocket:
            yield iterate_messages(websocket)

    if request.param == "websocket":
        return open_socket
    return lambda path, key=None, **query: server.events(f"{path}/events", key, **query)


def test_stream_fast_job_sends_every_transition(open_stream):
    job = tasks.flaky.using(tenant="acme").enqueue()
    with open_stream(f"jobs/{job.id}", create_token()) as events:
        assert next(events)["status"] == "pending"
        # One transaction, so that the server can read nothing but the end.
        with transaction.atomic():
            drain(advance=True)
        rest = list(events)
    assert get_statuses(rest) == ["running", "retrying", "running", "retrying", "running", "completed"]
    assert (rest[1]["error_message"], rest[1]["result"]) == ("ConnectionError: attempt 1", None)
    assert rest[-1]["result"] == {"value": "third time"}
    with open_stream(f"jobs/{job.id}", create_token()) as late:
        assert list(late) == rest[-1:]


@pytest.mark.parametrize("result", [None, {"url": "/done"}])
def test_stream_with_watch_token_sends_only_granted_fields(open_stream, result):
    job = tasks.resize.enqueue(path="private")
    with open_stream(f"jobs/{job.id}", token=job.watch_token(result=bool(result))) as events:
        assert next(events) == {"id": str(job.id), "status": "pending", "progress": None, "result": None}
        ((_, token),) = remote_leases.lease_jobs("images", worker="w")
        assert next(events)["status"] == "running"
        for done in range(1, 6):
            remote_leases.renew_lease(
                job.id, token, worker="w", report={"done": done, "total": 5, "message": ""}
            )
        assert any(event["progress"]["done"] == 5 for event in events)
        remote_leases.complete_job(job.id, token, {"url": "/done"}, worker="w")
        assert [(event["status"], event["result"]) for event in events] == [("completed", result)]


def test_stream_workflow_sends_each_step_change(open_stream):
    flow = Flow("w", context={"private": 1}).wait_for("go").step("add", tasks.add.prepare(1), after="go")
    workflow = flow.start(tenant="acme")
    path = f"workflows/{workflow.id}"
    with (
        open_stream(path, create_token()) as events,
        open_stream(path, token=workflow.watch_token(result=True)) as public,
    ):
        assert get_statuses(next(events)["steps"]) == ["running", "pending"]
        workflow.send("go", "now")
        assert get_statuses(next(events)["steps"]) == ["completed", "running"]
        drain()
        assert get_statuses(events)[-1] == "completed"
        *_, last = public
    assert last["result"] == {"go": "now", "add": 1}
    assert "job_id" not in last["steps"][0]


def test_stream_queue_sends_tenant_backlog(server):
    with server.socket("queues/images", **build_auth_header(create_token())) as websocket:
        events = iterate_messages(websocket)
        assert next(events)["pending"] == 0
        tasks.resize.using(tenant="other").enqueue()
        tasks.resize.using(tenant="acme").enqueue_many([{}, {}])
        assert next(events)["pending"] == 2


def test_revoke_key_or_delete_job_ends_streams(server):
    job = tasks.echo.enqueue()
    key, token = ApiKey.issue("k", all_tenants=True)
    with ExitStack() as stack:
        by_key = stack.enter_context(server.events(f"jobs/{job.id}/events", token))
        by_token = stack.enter_context(server.events(f"jobs/{job.id}/events", token=job.watch_token()))
        websocket = stack.enter_context(server.socket(f"jobs/{job.id}", **build_auth_header(token)))
        key.revoke()
        assert get_statuses(by_key) == ["pending"]
        with pytest.raises(ConnectionClosed, match="4401"):
            list(websocket)
        Job.objects.all().delete()
        assert get_statuses(by_token) == ["pending"]


@pytest.mark.once
def test_idle_stream_sends_keepalive_and_ends_at_token_expiry(transactional_db, client, monkeypatch):
    monkeypatch.setattr(subscription, "KEEPALIVE_INTERVAL_SECONDS", 0.01)
    job = tasks.echo.enqueue()
    quiet = client.get(f"{V1}jobs/{job.id}/events", {"token": job.watch_token()})
    assert next(quiet.streaming_content).startswith(b"event: status\ndata: {")
    assert next(quiet.streaming_content) == b": keep-alive\n\n"
    quiet.close()
    # The token is valid at authentication, however long the request takes to get there.
    issued = time.time()
    monkeypatch.setattr(watch, "_get_current_time", lambda: issued)
    response = client.get(f"{V1}jobs/{job.id}/events", {"token": job.watch_token(expires_in=0.05)})
    first, *rest = response.streaming_content
    assert b'"status":"pending"' in first and set(rest) <= {b": keep-alive\n\n"}


def test_stream_lifetime_applies_only_to_logins(transactional_db, client, monkeypatch):
    monkeypatch.setattr(subscription, "LOGIN_LIFETIME_SECONDS", 0)
    job = tasks.echo.enqueue()
    client.force_login(create_user("clerk", "view_job", is_staff=True))
    by_login, *others = (
        client.get(f"{V1}jobs/{job.id}/events", **credential).streaming_content
        for credential in (
            {},
            {"headers": build_auth_header(create_token(None))},
            {"data": {"token": job.watch_token()}},
        )
    )
    assert len(list(by_login)) == 1
    drain()
    for chunks in others:
        assert b'"status":"completed"' in list(chunks)[-1]


@pytest.mark.once
def test_slow_subscriber_loses_old_states_but_not_last():
    behind = Subscription("job", 1, Caller(None), State(0, 0))
    for number in range(1, 10_001):
        behind.publish(State(number, number, is_final=number == 10_000))
    frames = list(behind.iterate_frames())
    assert len(frames) < 100 and frames[-1] == b"10000"


def send_raw_request(server, line, token, body=""):
    link = socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.settimeout(30)
    host, port = server.address.split(":")
    link.connect((host, int(port)))
    method, path = line.split()
    headers = f"Host: {host}\r\nAuthorization: Bearer {token}\r\nContent-Length: {len(body)}"
    link.sendall(f"{method} {V1}{path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    return link


@pytest.mark.once
def test_stalled_subscriber_blocks_no_other(server):
    job = tasks.resize.using(max_attempts=9).enqueue(filler="x" * 2_000_000)
    with send_raw_request(server, f"GET jobs/{job.id}/events", create_token(None)) as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 200"
        with server.events(f"jobs/{job.id}/events", token=job.watch_token()) as events:
            next(events)
            for _ in range(3):
                remote_leases.fail_job(
                    job.id, remote_leases.lease_jobs("images", worker="w")[0].token, "again", worker="w"
                )
                assert get_statuses([next(events), next(events)]) == ["running", "retrying"]
            job.cancel()
            assert get_statuses(events) == ["cancelled"]


@pytest.mark.postgres
def test_stream_after_connection_loss_sends_final_state(server):
    job = tasks.echo.enqueue()
    with server.events(f"jobs/{job.id}/events", token=job.watch_token()) as events:
        wait_until(Job.objects.filter(watched=True).exists)
        # The server may not have opened its listening connection yet.
        wait_until(lambda: execute_sql(f"SELECT pg_terminate_backend(pid) {SERVER_SESSIONS}"))
        drain()
        assert get_statuses(events) == ["pending", "running", "completed"]


@pytest.mark.postgres
def test_subscribe_waits_for_no_lock_and_marks_only_its_job(server):
    locked, other, unwatched = (tasks.echo.enqueue() for _ in range(3))
    with ExitStack() as streams:
        with transaction.atomic():
            Job.objects.select_for_update().get(id=locked.id)
            opening = (
                server.events(f"jobs/{job.id}/events", token=job.watch_token()) for job in (locked, other)
            )
            opened = list(map(streams.enter_context, opening))
            assert get_statuses(map(next, opened)) == ["pending", "pending"]
            assert Job.objects.get(watched=True) == other
        wait_until(Job.objects.filter(id=locked.id, watched=True).exists)
    assert Job.objects.get(watched=False) == unwatched


@pytest.mark.postgres
def test_streams_and_long_polls_work_on_notifications_only(transactional_db, configure, client):
    configure(POLL_INTERVAL=3600)
    wait_until(
        lambda: not any(thread.name in ("flowq-hub", "flowq-porter") for thread in threading.enumerate())
    )
    workflow = Flow("w").wait_for("go").step("resize", tasks.resize, after="go").start(tenant="acme")
    stream = client.get(f"{V1}workflows/{workflow.id}/events", {"token": workflow.watch_token()})
    events = parse_event_data(
        line for chunk in stream.streaming_content for line in chunk.decode().splitlines()
    )
    next(events)
    remote_worker = Api(access="worker")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(remote_worker.lease, wait_secs=30)
        wait_until(lambda: any(not waiter.is_new for waiter in list(long_polls._lease_poller._subscribers)))
        wait_until(type(workflow).objects.filter(watched=True).exists)
        workflow.send("go")
        assert get_statuses(next(events)["steps"]) == ["completed", "running"]
        remote_worker.report(waiting.result()[0], "complete")
    assert get_statuses(events)[-1] == "completed"


@pytest.mark.postgres
def test_waiting_requests_hold_no_connections(server):
    job, key, worker_key = tasks.echo.enqueue(), create_token(None), create_token(None, "worker")
    with ExitStack() as stack:
        for _ in range(15):
            stack.enter_context(
                send_raw_request(server, "POST queues/q/lease", worker_key, '{"wait_secs": 30}')
            )
        unopened = [
            stack.enter_context(send_raw_request(server, f"GET jobs/{job.id}/events", key)) for _ in range(30)
        ]
        for link in unopened:
            assert link.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: execute_sql(f"SELECT count(*) {SERVER_SESSIONS}")[0][0] <= 4)


def lease(server, token, queue="images", **fields):
    response = server.http.post(
        f"queues/{queue}/lease", json=fields, headers=build_auth_header(token), timeout=40
    )
    return [leased["job"]["id"] for leased in response.json()["jobs"]]


def test_long_polls_divide_arriving_jobs(server):
    acme, other = (create_token(tenant, "worker") for tenant in ("acme", "other"))
    with ThreadPoolExecutor(8) as threads:
        waiting = [threads.submit(lease, server, acme, wait_secs=30) for _ in range(4)]
        assert lease(server, other, wait_secs=1) == []
        job_ids = tasks.resize.using(tenant="acme").enqueue_many([{}] * 3)
        job_ids.append(tasks.resize.using(tenant="acme", run_after=0.2).enqueue().id)
        assert sorted(future.result() for future in waiting) == [[str(job_id)] for job_id in job_ids]


@pytest.mark.once
def test_long_poll_after_disconnect_leases_nothing(server):
    token = create_token(None, "worker")
    with send_raw_request(server, "POST queues/images/lease", token, '{"wait_secs": 30}'):
        assert lease(server, token, "elsewhere", wait_secs=1) == []
    assert server.http.get("../../health").status_code == 200
    tasks.resize.enqueue()
    assert lease(server, token, "elsewhere", wait_secs=1) == []
    assert Job.objects.get().status == "pending"
