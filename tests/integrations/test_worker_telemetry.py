import json
import signal
import socket
from secrets import token_hex

import httpx
import pytest

from tests.app.models import Entry
from tests.monitoring.tasks import atraced, charge, decline, flake, linger
from tests.support.processes import find_free_port
from tests.support.waiting import wait_for_status, wait_until

WORKER = ("-m", "django", "flowq", "worker", "--skip-checks")


@pytest.mark.long
def test_worker_serves_health_metrics_and_status(start_program, run_command):
    port = find_free_port()
    worker = start_program(*WORKER, "--health-port", port, "--grace", 120, "-v", "2").wait_for_output(
        "worker ready"
    )
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as http:
        wait_until(lambda: http.get("/ready").status_code == 200)
        assert (http.head("/health/").status_code, http.get("/other").status_code) == (200, 404)

        assert (
            run_command("enqueue", "ops.note", "text=ab", "times=2", "--wait", "--json").data["result"]
            == "abab"
        )
        assert run_command("enqueue", "ops.decline", "message=\x1b[2J", "--wait", "1m").code == 1
        assert run_command("enqueue", "ops.note", "--run-after", "1h", "--wait", "50ms").code == 4
        counted = 'flowq_jobs_total{outcome="completed",queue="default"} 1.0'
        wait_until(lambda: counted in http.get("/metrics").text)

        job = wait_for_status(linger.enqueue("go"), "running")
        (process,) = run_command("status", "--json").data["workers"]
        assert [(activity["task_name"], activity["count"]) for activity in process["running"]] == [
            ("ops.linger", 1)
        ]
        assert "ops.linger (1)" in run_command("status").out
        assert run_command("doctor").code == 0

        worker.send_signal(signal.SIGTERM)
        wait_until(lambda: http.get("/ready").status_code == 503)
        assert http.get("/health").status_code == 200
    Entry.objects.create(label="go")
    assert worker.wait() == 0
    wait_for_status(job, "completed")
    assert "ops.note" in worker.output.partition("worker ready")[2].partition(" completed")[0]
    assert "PermanentError: \\x1b[2J" in worker.output


@pytest.mark.once
def test_health_port_in_use_reports_error(run_command, monkeypatch):
    monkeypatch.setattr("django_flowq.logs.configure_console_logging", lambda successes: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_command("worker", "--health-port", taken.getsockname()[1])
    assert result.code
    assert "--health-port: cannot listen" in result.err


@pytest.mark.once
def test_worker_sends_failures_to_sentry_and_exports_spans(start_program, tmp_path):
    card, trace_id = token_hex(8), token_hex(16)
    plain, secret = decline.using(tenant="acme").enqueue("out of stock"), charge.enqueue(card, 5)
    flake.enqueue()
    atraced.using(metadata={"otel": {"traceparent": f"00-{trace_id}-{token_hex(8)}-01"}}).enqueue()
    worker = start_program(
        *WORKER,
        "--burst",
        "--settings=tests.integrations.telemetry_settings",
        flowq={"MIDDLEWARE": ["django_flowq.integrations.otel.TracingMiddleware"]},
        TELEMETRY_DIRECTORY=str(tmp_path),
    )
    assert worker.wait() == 0
    sent, exported = ((tmp_path / name).read_text() for name in ("events", "spans"))
    assert card not in sent + exported + worker.output

    events = {event["extra"]["job_id"]: event for event in map(json.loads, sent.splitlines())}
    assert set(events) == {str(plain.id), str(secret.id)}, "A retry is not an event."
    identity = {"task_name": "ops.decline", "queue_name": "default", "tenant": "acme", "attempt": 1}
    assert identity.items() <= events[str(plain.id)]["extra"].items()
    error = events[str(plain.id)]["exception"]["values"][-1]
    assert (error["type"], error["value"]) == ("PermanentError", "out of stock")
    assert error["stacktrace"]["frames"][-1]["function"] == "decline"
    (error,) = events[str(secret.id)]["exception"]["values"]
    assert (error["type"], error["value"].splitlines()[0]) == ("ValueError", "card ******** was refused")
    assert "in charge" in error["value"]

    spans = {span["name"]: span for span in map(json.loads, exported.splitlines())}
    assert spans["run ops.atraced"]["context"]["trace_id"] == f"0x{trace_id}"
    assert spans["inside"]["parent_id"] == spans["run ops.atraced"]["context"]["span_id"]


@pytest.mark.once
def test_command_with_unreachable_database_has_own_exit_code(start_program, tmp_path):
    away = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "gone" / "db.sqlite3")}
    program = start_program("-m", "django", "flowq", "status", DATABASES={"default": away})
    assert program.wait() == 5
    assert "did not answer: unable to open database file" in program.output
