import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_flowq import DeadLetter, Flow, Job, Workflow
from django_flowq.db import clock
from django_flowq.tasks import registry
from django_flowq.testing import drain, run_next
from django_flowq.workflows import specs
from tests.workflows import tasks
from tests.workflows.support import build_diamond, finish_due_jobs, get_statuses, run
from tests.workflows.tasks import echo, get_recorded_labels, inject_failures

pytestmark = pytest.mark.django_db


def test_diamond_runs_in_order_and_collects_results():
    workflow = build_diamond(context={"source": "web"}, metadata={"app": "shop"}).start()
    assert (workflow.status, Job.objects.count()) == ("running", 1)
    stored = Workflow.objects.get()
    assert {field.attname: getattr(workflow, field.attname) for field in Workflow._meta.concrete_fields} == {
        field.attname: getattr(stored, field.attname) for field in Workflow._meta.concrete_fields
    }
    drain()
    assert workflow.wait(0).context == {"source": "web", "a": 1, "b": 2, "c": 3, "d": 4}
    assert (workflow.status, workflow.error, get_recorded_labels()) == (
        "completed",
        None,
        ["a", "b", "c", "d"],
    )
    last = workflow.steps.get(name="d")
    assert (last.after, last.result, last.job.status) == (["b", "c"], 4, "completed")
    assert workflow.created_at <= last.started_at <= last.finished_at <= workflow.finished_at


@pytest.mark.parametrize(
    ("policy", "status", "steps"),
    [
        ("halt", "failed", "completed failed cancelled cancelled"),
        ("skip", "partially_failed", "completed skipped completed skipped"),
        (" Continue", "partially_failed", "completed failed completed completed"),
    ],
)
def test_failure_policy_sets_step_and_workflow_statuses(policy, status, steps):
    inject_failures("b")
    workflow = run(build_diamond(policy))
    assert (workflow.status, list(get_statuses(workflow).values())) == (status, steps.split())
    assert workflow.error == "Step 'b' failed: PermanentError: b is broken"
    assert "b" not in workflow.context


def test_step_job_keeps_its_queue_delay_and_retries():
    call = tasks.flaky.using(queue_name="far", priority=3, run_after=100).prepare("done")
    workflow = Flow.chain("options", echo, call).start()
    drain()
    job = workflow.steps.get(name="flaky").job
    assert (job.queue_name, job.priority, job.max_attempts) == ("far", 3, 3)
    assert 90 < (job.run_after - job.created_at).total_seconds() <= 100
    drain(advance=True)
    assert workflow.context["flaky"] == 3


def test_process_without_task_creates_its_job(monkeypatch):
    workflow = Flow.chain(
        "deploy", echo, tasks.pay.prepare("4242", 5), tasks.read_context_async.prepare("echo")
    ).start()
    with monkeypatch.context() as patch:
        patch.delitem(registry.tasks, tasks.pay.name)
        run_next()
        assert workflow.steps.get(name="pay").job.visible_payload == {"card": "********", "cents": 5}
    drain()
    assert workflow.wait(0).status == "completed"
    spec = specs.build_task_spec(tasks.read_context_async)
    assert specs.build_stub_task(spec, "").definition.is_async


@pytest.mark.parametrize(("policy", "status"), [("halt", "failed"), ("continue", "partially_failed")])
def test_cancel_step_job_applies_failure_policy(policy, status):
    workflow = build_diamond(policy).start()
    run_next()
    workflow.steps.get(name="b").job.cancel("By hand.")
    drain()
    assert (workflow.wait(0).status, workflow.error) == (
        status,
        "Step 'b' failed: Its job was cancelled: By hand.",
    )


def test_job_missing_start_by_fails_its_step():
    workflow = Flow.chain("late", echo.using(queue_name="nobody", start_by=5)).start()
    drain(["default"], advance=10)
    assert (workflow.wait(0).status, DeadLetter.objects.get().reason) == ("failed", "deadline_missed")


def test_mermaid_shows_status_and_escapes_names():
    flow = Flow("x").step('a"]-->b\\<script>`%%', echo).wait_for("end", after='a"]-->b\\<script>`%%')
    workflow = flow.start()
    drain()
    assert workflow.mermaid().split("\n    ")[:4] == [
        "graph TD",
        's0["a#34;#93;--#62;b#92;#60;script#62;#96;#37;#37;"]:::completed',
        's1(["end"]):::waiting',
        "s0 --> s1",
    ]


@pytest.mark.postgres
def test_statement_count_is_independent_of_batch_size(monkeypatch):
    # Otherwise the clock would be read again in whichever batch its estimate expires.
    monkeypatch.setattr(clock, "_MAX_READING_AGE_SECONDS", 3600)

    def count_statements(count):
        Flow.start_many([build_diamond() for _ in range(count)])
        with CaptureQueriesContext(connection) as queries:
            finish_due_jobs(on_record=lambda: setattr(queries, "initial_queries", len(connection.queries)))
        Workflow.objects.all().cancel()
        return len(queries)

    assert count_statements(15) == count_statements(60) < 15
