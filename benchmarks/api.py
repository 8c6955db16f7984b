"""The HTTP API and its streams, on one uvicorn process."""

import json
import resource
import socket
import statistics
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection

from django.conf import settings

from benchmarks.api_tasks import exposed, remote
from benchmarks.harness import execute_sql, measure_seconds, scenario, wait_until
from django_flowq.jobs import remote_leases
from django_flowq.models import ApiKey, Job
from tests.support.processes import find_free_port

CONNECTION_COUNT_SQL = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'flowq-bench-server'"


@contextmanager
def run_server(bench, pool=True):
    """Django advises its pool under ASGI, where a request would otherwise open a connection."""
    options = {"application_name": "flowq-bench-server", **({"pool": True} if pool else {})}
    database = {**settings.DATABASES["default"], "CONN_MAX_AGE": 0, "OPTIONS": options}
    port = find_free_port()
    command = ("-m", "uvicorn", "benchmarks.api_server:application", "--port", port, "--no-access-log")
    overrides = {"ROOT_URLCONF": "benchmarks.api_server", "DATABASES": {"default": database}}
    with bench.run_program(*command, "--backlog", 4096, ready="Uvicorn running", **overrides):
        yield port


class Client:
    def __init__(self, port, tenant=None, access="read_write"):
        self.port = port
        self.token = ApiKey.issue("bench", tenant=tenant, all_tenants=tenant is None, access=access)[1]
        self.connection = HTTPConnection("127.0.0.1", port)

    def open(self, path, body=None):
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        self.connection.request("POST" if body else "GET", f"/flowq/api/v1/{path}", body, headers)
        response = self.connection.getresponse()
        assert response.status < 300, response.read()
        return response

    def call(self, path, body=None):
        return self.open(path, body).read()

    def measure_milliseconds(self, path, body=None, times=9):
        return 1000 * statistics.median(measure_seconds(partial(self.call, path, body)) for _ in range(times))

    def send(self, method, path, body=""):
        """Send a request on a new socket, whose response is left unread."""
        client_socket = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        headers = f"Host: bench\r\nAuthorization: Bearer {self.token}\r\nContent-Length: {len(body)}"
        client_socket.sendall(f"{method} /flowq/api/v1/{path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        return client_socket


def read_until(client_socket, expected):
    received = b""
    while expected not in received:
        received += (chunk := client_socket.recv(65_536))
        assert chunk, received


def build_job_request(n):
    return {"task_name": "exposed", "payload": {"n": n}}


@scenario
def http_enqueue(bench):
    batches, single_body = bench.scale_count(50), json.dumps(build_job_request(1)).encode()
    batch = json.dumps({"jobs": [build_job_request(n) for n in range(1000)]}).encode()

    def build_rate_measure(store):
        return lambda: 1000 * batches / measure_seconds(lambda: [store() for _ in range(batches)])

    with run_server(bench) as port:
        client = Client(port)
        client.call("jobs/batch", batch)
        measured, direct = bench.measure_medians(
            build_rate_measure(partial(client.call, "jobs/batch", batch)),
            build_rate_measure(lambda: exposed.enqueue_many({"n": n} for n in range(1000))),
        )
        bench.report(
            "Batch enqueue over HTTP", measured, "jobs/s", baseline=("enqueue_many", direct), at_least=0.5
        )
        measured, bare = bench.measure_medians(
            *(
                partial(client.measure_milliseconds, path, single_body, bench.scale_count(1000))
                for path in ("jobs", "bare")
            )
        )
        bench.report(
            "Single enqueue over HTTP", measured, "ms", baseline=("a bare DRF insert", bare), at_most=1.3
        )


@scenario
def http_reads(bench):
    count = bench.scale_count(1_000_000)
    # Nine in ten are finished, over ten tenants and seven queues.
    execute_sql(
        """INSERT INTO flowq_job (id, task_name, queue_name, tenant, payload, status, stage, finished_at)
        SELECT lpad(to_hex(n), 32, '0')::uuid, 'exposed', 'q' || mod(n, 7), 't' || mod(n, 10), '{"n":1}',
            CASE WHEN done THEN 'completed' ELSE 'pending' END, CASE WHEN NOT done THEN 1 END,
            CASE WHEN done THEN now() END
        FROM generate_series(1, %s) n, LATERAL (SELECT n < 0.9 * %s AS done) state""",
        [count, count],
    )
    execute_sql("VACUUM ANALYZE flowq_job")
    with run_server(bench) as port:
        for caller, client in (("all tenants", Client(port)), ("one tenant", Client(port, "t3"))):
            second_page = f"cursor={json.loads(client.call('jobs'))['next_cursor']}"
            lists = ("limit=100", "queue=q3", "status=pending", "status=completed", "status=failed")
            for path in (*(f"jobs?{query}" for query in (*lists, second_page)), "stats", "queues"):
                label = f"GET {path.replace(second_page, 'cursor=...')}, {caller}, {count:,} jobs"
                bench.report(label, client.measure_milliseconds(path), "ms", at_most=50)
            # No index serves this one, so it has no target.
            bench.report(
                f"GET jobs of an empty queue, {caller}", client.measure_milliseconds("jobs?queue=none"), "ms"
            )


@scenario
def completion_to_watcher(bench):
    def measure_delay(client):
        job = remote.enqueue()
        ((_, token),) = remote_leases.lease_jobs("remote", worker="bench")
        with closing(client.send("GET", f"jobs/{job.id}/events")) as client_socket:
            read_until(client_socket, b'"running"')
            wait_until(Job.objects.filter(id=job.id, watched=True).exists, interval=0.01)
            started_at = time.perf_counter()
            remote_leases.complete_job(job.id, token, worker="bench")
            read_until(client_socket, b'"completed"')
            return 1000 * (time.perf_counter() - started_at)

    with run_server(bench) as port:
        client = Client(port)
        delay = statistics.median(measure_delay(client) for _ in range(bench.scale_count(200)))
    bench.report("From the start of a completion to its watcher, median", delay, "ms", at_most=25)


@contextmanager
def sample_connection_counts():
    counts, stop = [], threading.Event()

    def count():
        while not stop.wait(0.01):
            counts.append(execute_sql(CONNECTION_COUNT_SQL)[0][0])

    thread = threading.Thread(target=count)
    thread.start()
    try:
        yield counts
    finally:
        stop.set()
        thread.join()


@scenario
def open_streams(bench):
    streams, polls = bench.scale_count(2_000), bench.scale_count(200)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 10_000), hard_limit))
    job_ids = exposed.enqueue_many({"n": n} for n in range(streams))
    with run_server(bench, pool=False) as port, sample_connection_counts() as counts, ExitStack() as stack:
        reader, worker = Client(port), Client(port, access="worker")
        stream_sockets = [
            stack.enter_context(reader.send("GET", f"jobs/{job_id}/events")) for job_id in job_ids
        ]
        for client_socket in stream_sockets:
            read_until(client_socket, b'"pending"')
        lease = partial(worker.send, "POST", "queues/remote/lease", '{"wait_secs": 30}')
        poll_sockets = [stack.enter_context(lease()) for _ in range(polls)]
        # Long polls send nothing while they wait. Once a later poll has timed out, they are all waiting.
        worker.call("queues/other/lease", b'{"wait_secs": 3}')
        idle_count = counts[-1]
        remote.enqueue_many([{}] * polls)
        lease_seconds = measure_seconds(
            lambda: [read_until(client_socket, b"lease_token") for client_socket in poll_sockets]
        )
        Job.objects.filter(task_name="exposed").cancel()
        notify_seconds = measure_seconds(
            lambda: [read_until(client_socket, b'"cancelled"') for client_socket in stream_sockets]
        )
    load = f"{streams:,} streams and {polls} long polls, no pool"
    bench.report(f"Database connections at rest, {load}", idle_count, "connections", at_most=10)
    bench.report("Peak while they all open and are served", max(counts), "connections", at_most=10)
    bench.report("Giving every long poll a job", lease_seconds, "s")
    bench.report("Sending every stream its final event", notify_seconds, "s")
