import pytest

from django_flowq import Flow, Job, Ref
from django_flowq.testing import drain, run_next
from tests.workflows.support import run
from tests.workflows.tasks import clear_failures, echo, get_recorded_labels, inject_failures, record_item

pytestmark = pytest.mark.django_db


def build_fan_out(items, **options):
    flow = Flow("fan", context={"items": items}).step("all", record_item, fan_out=Ref("items"), **options)
    return flow.step("join", echo.prepare(Ref("all.results")), after="all")


def test_fan_out_counts_progress_and_keeps_result_order():
    workflow = build_fan_out([1, 2, 3]).start()
    Job.objects.filter(item_index=2).update(priority=9)
    run_next()
    assert workflow.steps.values_list("items_total", "items_completed", "items_failed")[0] == (3, 1, 0)
    assert "all 1/3" in workflow.mermaid()
    drain()
    assert (get_recorded_labels(), workflow.context["join"]) == (["item 3", "item 1", "item 2"], [2, 4, 6])
    assert run(build_fan_out([])).context["all"] == {"results": []}


def test_failed_item_halts_and_retry_runs_only_incomplete_items():
    inject_failures("item 2")
    workflow = run(build_fan_out([1, 2, 3]))
    assert (workflow.error, get_recorded_labels()) == (
        "Step 'all' failed: Item 1: PermanentError: item 2 is broken",
        ["item 1"],
    )
    clear_failures()
    workflow.retry()
    drain()
    assert (get_recorded_labels(), workflow.context["join"]) == (["item 1", "item 2", "item 3"], [2, 4, 6])


def test_fan_out_with_continue_passes_completed_results():
    inject_failures("item 2")
    workflow = run(build_fan_out([1, 2, 3], on_failure="continue"))
    assert (workflow.status, workflow.context["join"]) == ("partially_failed", [2, None, 6])


def test_fan_out_with_oversized_results_fails(monkeypatch):
    monkeypatch.setattr("django_flowq.workflows.history.MAX_RESULT_BYTES", 5)
    assert "results are over" in run(build_fan_out([100, 200, 300])).error
