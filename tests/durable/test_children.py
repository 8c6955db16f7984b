"""Children: results, failures, cancellation, retention and replay."""

from functools import partial

import pytest

from django_flowq import ChildFailed, DeadLetter, Flow, Job, PermanentError, Workflow, task
from django_flowq.db import clock
from django_flowq.durable import children, suspensions
from django_flowq.jobs import retention
from django_flowq.models import ChildLink, Message, Suspension
from django_flowq.testing import drain, run_next
from tests.app.models import Entry
from tests.durable import tasks
from tests.durable.tasks import DAY, get_labels, record

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("isolated_registry")]


def finish_job(job):
    drain()
    job.refresh_from_db()
    return job


def clear_failures():
    Entry.objects.filter(label__startswith="fail").delete()


@pytest.mark.parametrize("child_count", [0, 1, 4, 5])
def test_run_children_across_pages_returns_results_in_order(monkeypatch, child_count):
    monkeypatch.setattr(children, "_PAGE_SIZE", 2)
    job = finish_job(tasks.double_all.using(tenant="acme").enqueue(list(range(child_count))))
    assert job.return_value == [2 * number for number in range(child_count)]
    assert job.runs == (2 if child_count else 1)
    assert list(Job.objects.values_list("tenant", flat=True)) == ["acme"] * (child_count + 1)


def test_run_child_with_flow_returns_its_context():
    job = finish_job(tasks.run_flow.using(tenant="acme").enqueue(3))
    assert (job.return_value, Workflow.objects.get().tenant) == ({"double": 6}, "acme")


def test_run_child_under_parents_ordered_limit_does_not_deadlock():
    assert finish_job(tasks.descend_in_order.enqueue(2)).return_value == 2


def test_run_children_with_failure_raises_or_collects():
    record("fail 2")
    assert finish_job(tasks.double_all.enqueue([1, 2], True)).return_value == [2, "failed"]
    job = finish_job(tasks.double_all.enqueue([1, 2]))
    assert (job.status, job.failures) == ("failed", 1)
    assert job.error.startswith("ChildFailed: Child 1 of step 'double'")
    assert job.error.endswith("number=2 is rejected")


def test_run_children_with_invalid_call_creates_none():
    def handler(context):
        context.run_children("children", [tasks.double.prepare(1), tasks.double])

    job = finish_job(task(takes_context=True)(handler).enqueue())
    assert "task.prepare(" in job.error
    assert Job.objects.count() == 1


def test_cancel_waiting_child_resumes_parent():
    job = tasks.double_all.enqueue([1], True)
    assert "for 1 of its children" in run_next().waiting_reason
    job.child_links.get().child_job.cancel()
    assert finish_job(job).return_value == ["cancelled"]


def test_cancel_parent_reaches_descendants_and_flows():
    root = finish_job(tasks.descend.enqueue(3))
    flow_parent = tasks.run_flow.enqueue(1)
    run_next()
    root.cancel()
    flow_parent.cancel()
    assert list(Job.objects.values_list("status", flat=True)) == ["cancelled"] * 6
    assert (Workflow.objects.get().status, Suspension.objects.count()) == ("cancelled", 0)


def test_durable_function_as_workflow_step_completes_the_step():
    workflow = Flow("outer").step("inner", tasks.run_flow.prepare(2)).start()
    drain()
    workflow.refresh_from_db()
    assert workflow.context == {"inner": {"double": 4}}


def test_poll_resumes_parent_whose_child_sent_no_notification():
    job = tasks.double_all.enqueue([1])
    run_next()
    # As a 0.1.2 worker, which does not know the trait.
    Job.objects.update(traits=None)
    run_next()
    job.refresh_from_db()
    assert job.is_suspended
    assert suspensions.poll_children(clock.now() + DAY) == 1
    assert finish_job(job).return_value == [2]


def test_prune_keeps_children_until_parent_is_deleted():
    def handler(context):
        values = context.run_children(
            "children", [tasks.double.prepare(1), Flow("child").step("a", tasks.double.prepare(2))]
        )
        context.wait_for_message("input")
        return values

    job = finish_job(task(takes_context=True)(handler).enqueue())
    assert sum(retention.prune_finished(0)) == 0
    job.send_message("input")
    assert finish_job(job).return_value == [2, {"a": 4}]
    assert sum(sum(retention.prune_finished(0)) for _ in range(2)) == 3
    assert not any(model.objects.exists() for model in (Job, Workflow, ChildLink, Message))


@pytest.mark.parametrize("child_letter", ["open", "replayed", "purged"])
def test_replay_parent_reruns_only_failed_child_once(child_letter):
    record("fail 2")
    job = finish_job(tasks.double_all.enqueue([1, 2, 3]))
    clear_failures()
    letters = DeadLetter.objects.exclude(job=job)
    {"open": letters.count, "replayed": letters.replay, "purged": letters.purge}[child_letter]()
    assert finish_job(job.dead_letter.replay()).return_value == [2, 4, 6]
    assert get_labels() == ["double 1", "double 2", "double 3", "double 2"]


def test_replay_parent_retries_failed_flow():
    record("fail 2")
    job = finish_job(tasks.run_flow.enqueue(2))
    clear_failures()
    assert finish_job(job.dead_letter.replay()).return_value == {"double": 4}


def test_replay_parent_after_compensation_does_not_rerun_child_and_keeps_messages():
    def handler(context):
        try:
            return context.run_child("charge", tasks.double.prepare(2))
        except ChildFailed:
            context.checkpoint("refund", partial(record, "refund"))
        if Entry.objects.filter(label="fail 2").exists():
            raise PermanentError
        return context.wait_for_message("input")

    record("fail 2")
    job = task(takes_context=True)(handler).enqueue()
    job.send_message("input", "early")
    finish_job(job)
    clear_failures()
    assert finish_job(job.dead_letter.replay()).return_value == "early"
    assert get_labels() == ["double 2", "refund"]
