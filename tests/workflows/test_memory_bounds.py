import tracemalloc
from contextlib import contextmanager

import pytest

from django_flowq import Flow, InvalidWorkflow, Job, Ref, Workflow, task
from django_flowq.testing import drain
from django_flowq.workflows import sizing, step_jobs, validation
from tests.workflows.support import claim, finish, get_statuses, run, set_buffer_size
from tests.workflows.tasks import echo, inject_failures, record, record_item

pytestmark = pytest.mark.django_db

VALUE_BYTES = 100_000
VALUE_COUNT = 60


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    set_buffer_size(monkeypatch, 2 * VALUE_BYTES)


@contextmanager
def assert_bounded_memory():
    """The block must never hold half of the VALUE_COUNT large values."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < VALUE_BYTES * VALUE_COUNT / 2
    finally:
        tracemalloc.stop()


@task
def create_large_result(item: int = 0) -> dict:
    return {"id": item, "text": "x" * VALUE_BYTES}


@task(takes_context=True)
def count_results(context) -> int:
    with assert_bounded_memory():
        return sum(1 for _ in context.results.values())


def build_shared_value_flow(step_count):
    flow = Flow("shared", context={"value": "x" * VALUE_BYTES})
    for index in range(step_count):
        flow.step(f"s{index}", echo.prepare(Ref("value")))
    return flow


def test_start_with_many_refs_to_one_value_has_bounded_memory():
    build_shared_value_flow(1).start()
    with assert_bounded_memory():
        workflow = build_shared_value_flow(VALUE_COUNT).start()
    payloads = Job.objects.filter(step__workflow=workflow).values_list("payload", flat=True)
    assert [len(payload["value"]) for payload in payloads] == [VALUE_BYTES] * VALUE_COUNT


def test_start_past_the_payload_total_is_refused_before_any_query(django_assert_num_queries):
    with django_assert_num_queries(0), pytest.raises(InvalidWorkflow, match="bytes of payloads in all"):
        build_shared_value_flow(3_000).start()


def test_launch_past_the_payload_total_fails_only_that_workflow(monkeypatch):
    monkeypatch.setattr(step_jobs, "MAX_TOTAL_PAYLOAD_BYTES", 3 * VALUE_BYTES)
    too_large, other = Flow.start_many([build_shared_value_flow(10), build_shared_value_flow(2)])
    drain()
    assert (too_large.wait(0).status, other.wait(0).status) == ("failed", "completed")
    assert "bytes of payloads in all" in too_large.error
    assert Job.objects.filter(step__workflow=too_large).count() == 3


def test_check_past_the_definition_size_is_refused(monkeypatch):
    monkeypatch.setattr(validation, "MAX_DEFINITION_BYTES", 3 * VALUE_BYTES)
    with pytest.raises(InvalidWorkflow, match="definitions are over 300,000 bytes"):
        Flow.chain("large", *[echo.prepare("x" * VALUE_BYTES)] * 3).check()


def test_reading_many_large_results_has_bounded_memory():
    names = [f"s{index}" for index in range(VALUE_COUNT)]
    flow = Flow("readers").wait_for("go")
    for index, name in enumerate(names):
        flow.step(name, create_large_result.prepare(index))
        flow.step(f"read_{name}", echo.prepare(Ref(f"{name}.id")), after=[name, "go"])
    workflow = run_until_blocked(flow.step("count", count_results, after=names))
    with assert_bounded_memory():
        workflow.send("go")
    drain()
    context = workflow.wait(0).context
    assert [context[f"read_{name}"] for name in names] == list(range(VALUE_COUNT))
    assert context["count"] == VALUE_COUNT


def run_until_blocked(flow):
    workflow = flow.start()
    drain()
    return workflow


def test_rollback_of_large_items_has_bounded_memory(monkeypatch):
    monkeypatch.setattr("django_flowq.workflows.history.MAX_RESULT_BYTES", VALUE_BYTES)
    flow = Flow("items", context={"items": list(range(VALUE_COUNT))}).wait_for("never")
    rollback = record_item.prepare(value=Ref("all.id"))
    flow.step("all", create_large_result, fan_out=Ref("items"), rollback=rollback, on_failure="continue")
    workflow = run_until_blocked(flow)
    with assert_bounded_memory():
        workflow.cancel()
    assert sorted(job.payload["value"] for job in drain()) == list(range(VALUE_COUNT))


def test_finishing_many_large_children_has_bounded_memory():
    child = Flow("child", context={"value": "x" * VALUE_BYTES}).step("a", echo)
    workflows = [Flow.chain("parent", child).start() for _ in range(VALUE_COUNT)]
    runs = claim()
    with assert_bounded_memory():
        finish(runs)
    assert {len(workflow.wait(0).context["child"]["value"]) for workflow in workflows} == {VALUE_BYTES}


def test_bulk_controls_split_batches_by_row_count(monkeypatch):
    monkeypatch.setattr(sizing, "MAX_BATCH_ROWS", 5)
    inject_failures("last")
    child = Flow("child", context={"items": [1, 2]}).step("all", record_item, fan_out=Ref("items"))
    large = run(Flow.chain("large", child, record.prepare("last")))
    small = [run(Flow.chain("small", record.prepare("last"))) for _ in range(2)]
    workflow_ids = [workflow.id for workflow in (large, *small)]
    assert list(sizing.split_by_row_count([workflow_ids])) == [workflow_ids[:1], workflow_ids[1:]]
    assert (Workflow.objects.retry(), Workflow.objects.cancel()) == (3, 3)
    assert get_statuses(large) == {"child": "completed", "record": "cancelled"}
