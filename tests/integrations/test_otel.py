import pytest
from django.db import connection
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import messaging_attributes

from django_flowq import Flow, Ref, task
from django_flowq.integrations.otel import TracingMiddleware
from django_flowq.jobs import middleware
from django_flowq.models import Job
from django_flowq.testing import drain
from tests.monitoring.tasks import charge, flake, note, relay


@pytest.fixture
def spans(db, configure, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    # The global provider can be set only once in a process.
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    middleware._load.cache_clear()
    configure(MIDDLEWARE=["django_flowq.integrations.otel.TracingMiddleware"])
    yield lambda name: [span for span in exporter.get_finished_spans() if span.name == name]
    middleware._load.cache_clear()


def test_request_job_and_nested_job_share_trace(spans):
    with trace.get_tracer("web").start_as_current_span("GET /"):
        job = relay.using(metadata={"mine": 1}).enqueue()
    drain()
    names = ["GET /", "enqueue ops.relay", "run ops.relay", "enqueue ops.note", "run ops.note"]
    chain = [spans(name)[0] for name in names]
    assert [span.parent.span_id for span in chain[1:]] == [span.context.span_id for span in chain[:-1]]
    assert chain[2].links[0].context.span_id == chain[1].context.span_id
    assert {span.attributes["messaging.message.id"] for span in chain[1:3]} == {str(job.id)}
    assert job.metadata["mine"] == 1


def test_run_without_same_trace_starts_new_trace(spans, monkeypatch):
    monkeypatch.setattr(TracingMiddleware, "same_trace", False)
    note.enqueue_many({"text": text} for text in "abc")
    assert [job.result for job in drain()] == ["a", "b", "c"]
    (sent,) = spans("enqueue ops.note")
    assert sent.attributes["messaging.batch.message_count"] == 3
    assert [(run.parent, run.links[0].context.span_id) for run in spans("run ops.note")] == [
        (None, sent.context.span_id)
    ] * 3


def test_trace_failed_step_quoting_workflow_secret_omits_message(spans):
    parse = task(name="ops.parse", max_attempts=1)(lambda text: int(text))
    flow = Flow("order", context={"card": "4242 4242"})
    flow.step("parse", parse.prepare(Ref("card")))
    flow.step("charge", charge.prepare(Ref("card"), 1), after=["parse"])
    flow.start()
    (job,) = drain()
    (span,) = spans("run ops.parse")
    assert span.attributes["error.type"] == "ValueError"
    assert "4242 4242" not in f"{span.to_json()} {job.error} {job.attempts.get().traceback}"


def test_failed_run_records_error_without_secret(spans):
    flake.enqueue()
    charge.enqueue("4242424242424242", 1)
    drain(advance=True)
    assert [run.attributes["flowq.attempt"] for run in spans("run ops.flake")] == [1, 2]
    assert spans("run ops.flake")[0].events[0].attributes["exception.message"] == "try again"
    (charged,) = spans("run ops.charge")
    assert (charged.status.is_ok, charged.attributes["error.type"]) == (False, "ValueError")
    assert "4242424242424242" not in charged.to_json()


class RefuseCards:
    def enqueue(self, calls, call_next):
        raise ValueError(f"refused {calls[0].payload}")


def test_rejected_enqueue_records_error_without_secret(spans, configure):
    configure(MIDDLEWARE=["django_flowq.integrations.otel.TracingMiddleware", f"{__name__}.RefuseCards"])
    with pytest.raises(ValueError, match="4242424242424242"):
        charge.enqueue("4242424242424242", 1)
    (refused,) = spans("enqueue ops.charge")
    assert "4242424242424242" not in refused.to_json()
    assert (refused.status.is_ok, refused.attributes["error.type"]) == (False, "ValueError")


@pytest.mark.parametrize("junk", ["text", {"traceparent": 5}, {"traceparent": "00-zz"}])
def test_run_with_malformed_trace_metadata_succeeds(spans, junk):
    note.enqueue()
    Job.objects.update(metadata={"otel": junk})
    assert drain()[0].status == "completed"
    assert spans("run ops.note")[0].parent is None


def test_workflow_steps_join_starting_trace(spans):
    Flow.chain("two", note.prepare("a"), note.prepare("b")).start()
    drain()
    (started,) = spans("enqueue ops.note")
    assert [run.parent.span_id for run in spans("run ops.note")] == [started.context.span_id] * 2


@pytest.mark.parametrize(("operation_name", "operation_type"), [("enqueue", "send"), ("run", "process")])
def test_span_of_each_operation_has_required_attributes(spans, operation_name, operation_type):
    note.enqueue()
    drain()
    (span,) = spans(f"{operation_name} ops.note")
    expected = {
        messaging_attributes.MESSAGING_SYSTEM_NAME: "flowq",
        messaging_attributes.MESSAGING_OPERATION_NAME: operation_name,
        messaging_attributes.MESSAGING_OPERATION_TYPE: operation_type,
        messaging_attributes.MESSAGING_DESTINATION_NAME: "default",
        "server.address": connection.settings_dict["HOST"] or None,
    }
    assert {name: span.attributes.get(name) for name in expected} == expected
