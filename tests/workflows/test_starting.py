import pytest
from django.db import DatabaseError, connection, transaction

from django_flowq import Flow, InvalidState, Job, Ref, Step, Workflow
from django_flowq.testing import drain
from tests.workflows import tasks
from tests.workflows.support import build_diamond, run
from tests.workflows.tasks import echo, record

pytestmark = pytest.mark.django_db


def test_start_joins_transaction_and_honours_idempotency_key():
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        with pytest.raises(InvalidState, match="transaction is open"):
            build_diamond().start().wait(5)
        raise ZeroDivisionError
    assert not (Workflow.objects.exists() or Step.objects.exists() or Job.objects.exists())
    first, duplicate = (build_diamond().start(idempotency_key=7) for _ in range(2))
    other = build_diamond().start(idempotency_key=7, tenant="acme")
    assert (duplicate, first.is_duplicate, duplicate.is_duplicate, other.is_duplicate) == (
        first,
        False,
        True,
        False,
    )
    assert Job.objects.count() == 2


class TracingMiddleware:
    task_names = []

    def enqueue(self, calls, call_next):
        self.task_names.append([call.task_name.rpartition(".")[2] for call in calls])
        return call_next([call.with_metadata(trace="t1").using(tenant="acme") for call in calls])


def test_start_passes_every_call_to_middleware_once(configure):
    configure(MIDDLEWARE=[f"{__name__}.TracingMiddleware"])
    flow = Flow("traced", on_completed=tasks.record_completion).step(
        "a", echo, rollback=record.prepare("undo")
    )
    workflow = run(flow.step("sub", Flow.chain("child", tasks.read_job_context), after="a"))
    assert TracingMiddleware.task_names == [["echo", "record", "read_job_context", "record_completion"]]
    assert workflow.context["sub"]["read_job_context"] == {"tenant": "acme", "metadata": {"trace": "t1"}}
    assert workflow.tenant == "acme"


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_start_with_one_job_runs_one_statement_before_signals(events):
    statements = []

    def record_statement(execute, sql, params, many, context):
        result = execute(sql, params, many, context)
        if "flowq_" in sql and not sql.startswith("SELECT"):
            statements.append((connection.connection.info.transaction_status.name, len(events)))
        return result

    # Enough for the statement to be prepared.
    earlier = [build_diamond().start() for _ in range(8)]
    events.clear()
    with connection.execute_wrapper(record_statement):
        workflow = build_diamond().start()
    assert statements == [("INTRANS", 0)]
    assert [(name, details["job"].step.workflow) for name, details in events] == [("job_enqueued", workflow)]
    drain()
    assert earlier[-1].wait(0).context == workflow.wait(0).context == {"a": 1, "b": 2, "c": 3, "d": 4}


def build_halting_flow():
    flow = Flow("halts", context={"items": 1}).step("a", echo)
    return flow.step("b", tasks.record_item, fan_out=Ref("items"))


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(
    ("build", "queues", "broken"),
    [
        (build_diamond, {}, "INSERT INTO flowq_job"),
        (build_diamond, {"default": {"capacity": 5}}, "INSERT INTO flowq_depth_change"),
        (build_halting_flow, {}, "UPDATE flowq_job"),
    ],
)
def test_start_with_failing_statement_stores_nothing(build, queues, broken, configure):
    def fail(execute, sql, params, many, context):
        if broken in sql:
            sql, params = "SELECT * FROM no_such_table", None
        return execute(sql, params, many, context)

    configure(QUEUES=queues)
    with pytest.raises(DatabaseError), connection.execute_wrapper(fail):
        build().start()
    with transaction.atomic():
        build().start()
        transaction.set_rollback(True)
    assert not (Workflow.objects.exists() or Step.objects.exists() or Job.objects.exists())
    assert run(build()).is_finished
