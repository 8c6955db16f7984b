from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync

from django_flowq import DeadLetter, Flow, InvalidOption, InvalidState, Ref, Workflow
from django_flowq.testing import drain, run_next
from tests.workflows import tasks
from tests.workflows.support import build_diamond, build_waiting_flow, get_statuses, run
from tests.workflows.tasks import clear_failures, get_recorded_labels, inject_failures, record

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("early", [True, False])
def test_send_completes_step_and_ignores_second_message(early):
    workflow = build_waiting_flow(timeout=60).start()
    if not early:
        drain()
        assert get_statuses(workflow)["go"] == "waiting"
    assert workflow.send(" go ", {"by": "Ada"})
    assert ("go" in workflow.context) != early
    assert not workflow.send("go", {"by": "Bob"})
    drain(advance=True)
    assert (workflow.wait(0).status, workflow.context["b"]) == ("completed", "Ada")


def test_wait_step_times_out_and_then_rejects_messages():
    workflow = build_waiting_flow(timeout=timedelta(minutes=10)).start()
    drain(advance=599)
    assert get_statuses(workflow)["go"] == "waiting"
    drain(advance=601)
    assert "timed out waiting" in workflow.wait(0).error
    with pytest.raises(InvalidState, match="is failed"):
        workflow.send("go")
    with pytest.raises(InvalidOption, match="Did you mean 'go'"):
        workflow.send("goo")
    with pytest.raises(InvalidOption, match="message"):
        workflow.send("go", float("nan"))
    assert workflow.retry().send("go", {"by": "Ada"})


def test_timeout_fails_workflow_and_retry_resets_deadline():
    workflow = Flow("slow", timeout=30).step("sub", Flow("child").wait_for("never")).start()
    first_deadline = workflow.deadline
    drain(advance=True)
    assert (workflow.wait(0).status, workflow.error) == ("failed", "The workflow timed out after 30s.")
    assert workflow.children.get().status == "cancelled"
    workflow.retry()
    assert (workflow.status, workflow.error, workflow.retry_count) == ("running", None, 1)
    assert workflow.deadline > first_deadline
    assert workflow.children.get().status == "running"


def test_cancel_then_retry_completes_workflow(events):
    workflow = build_diamond(on_completed=tasks.record_completion, on_failed=tasks.record_alert).start()
    with pytest.raises(InvalidState, match="it is running"):
        workflow.retry()
    run_next()
    assert workflow.cancel("Changed my mind.")
    assert (workflow.status, workflow.error, workflow.cancel()) == ("cancelled", "Changed my mind.", False)
    drain()
    assert Workflow.objects.all().retry() == 1
    drain()
    assert get_recorded_labels() == [
        "a",
        "alert for diamond, cancelled",
        "b",
        "c",
        "d",
        "diamond ended completed",
    ]
    assert [details["workflow"].status for name, details in events if name == "workflow_finished"] == [
        "completed"
    ]
    with pytest.raises(InvalidState, match="it is completed"):
        workflow.retry()


def test_replay_retries_workflow_and_keeps_checkpoints():
    inject_failures("second part")
    workflow = run(Flow.chain("parts", tasks.run_two_checkpoints, record.prepare("next")))
    clear_failures()
    letter = DeadLetter.objects.get()
    assert letter.replay() == workflow.steps.first().job
    drain()
    assert (workflow.wait(0).status, get_recorded_labels()) == (
        "completed",
        ["first part", "second part", "next"],
    )
    with pytest.raises(InvalidState, match="already"):
        letter.replay()


def test_replay_counts_dead_letters_closed_on_later_pages(monkeypatch):
    monkeypatch.setattr("django_flowq.jobs.replay._PAGE_SIZE", 2)
    labels = list("abcdef")
    inject_failures(*labels)
    flow = Flow("wide")
    for label in labels:
        flow.step(label, record.prepare(label), on_failure="continue")
    run(flow)
    clear_failures()

    assert DeadLetter.objects.order_by("id")[:5].replay() == 5
    drain()
    assert sorted(get_recorded_labels()) == labels


def test_replay_in_running_workflow_raises():
    inject_failures("a")
    Flow("open").step("a", record.prepare("a"), on_failure="continue").wait_for("go").start()
    drain()
    with pytest.raises(InvalidState, match="cannot be retried now"):
        DeadLetter.objects.get().replay()


def test_async_methods_control_workflow():
    async def use():
        workflow = await Flow("async").wait_for("go").astart()
        await workflow.acancel()
        await workflow.aretry()
        await workflow.asend("go", 1)
        return (await workflow.await_(1)).context

    assert async_to_sync(use)() == {"go": 1}


def test_retry_reevaluates_condition_on_failed_step():
    inject_failures("quote")
    flow = Flow("billing").step("quote", record.prepare("quote", 5), on_failure="continue")
    flow.step("bill", record.prepare("bill", True), after="quote", when=Ref("quote") > 0)
    workflow = run(flow.step("receipt", record.prepare("receipt"), after="bill", when=Ref("bill")))
    assert get_statuses(workflow) == {"quote": "failed", "bill": "skipped", "receipt": "skipped"}
    clear_failures()
    workflow.retry()
    drain()
    assert (workflow.wait(0).status, get_recorded_labels()) == ("completed", ["quote", "bill", "receipt"])
