"""A retry of a step that has checkpoints, after the results that it reads have changed."""

import pytest
from django.urls import reverse

from django_flowq import DeadLetter, Flow, PermanentError, Ref, Workflow, task
from django_flowq.exceptions import InvalidOption
from django_flowq.testing import drain
from tests.api.support import Api
from tests.app.models import Entry
from tests.workflows.support import run
from tests.workflows.tasks import echo

pytestmark = pytest.mark.django_db


@task(name="changed_payloads.count")
def count_items():
    item_count = Entry.objects.get(label="settings").data["item_count"]
    return {"total": item_count, "batches": [item_count]}


@task(name="changed_payloads.bill", takes_context=True)
def bill_items(context, item):
    billed = context.checkpoint("charge", lambda: Entry.objects.create(label="charge", data=item).data)
    if Entry.objects.get(label="settings").data["fails"]:
        raise PermanentError("The step failed after its checkpoint.")
    return billed


def configure_tasks(item_count, fails=False):
    Entry.objects.update_or_create(
        label="settings", defaults={"data": {"item_count": item_count, "fails": fails}}
    )


def get_charges():
    return list(Entry.objects.filter(label="charge").order_by("id").values_list("data", flat=True))


@pytest.fixture(params=["task", "fan_out"])
def workflow(request):
    """It failed after a charge for 100 items, and the step that counted them was rolled back."""
    configure_tasks(100, fails=True)
    flow = Flow("billing").step("count", count_items, rollback=echo)
    if request.param == "task":
        flow.step("bill", bill_items.prepare(Ref("count.total")), after="count")
    else:
        flow.step("bill", bill_items, after="count", fan_out=Ref("count.batches"))
    failed = run(flow)
    assert (failed.status, get_charges()) == ("failed", [100])
    configure_tasks(10)
    return failed


@pytest.mark.parametrize("by_replay", [False, True])
def test_retry_changed_payload_without_policy_fails_step(workflow, by_replay):
    DeadLetter.objects.get().replay() if by_replay else workflow.retry()
    drain()
    assert workflow.wait(0).status == "failed"
    assert "checkpoints='discard'" in workflow.steps.get(name="bill").error
    assert get_charges() == [100]
    workflow.retry(checkpoints="discard")
    drain()
    assert (workflow.wait(0).status, get_charges()) == ("completed", [100, 10])


@pytest.mark.parametrize(("item_count", "policy"), [(10, "keep"), (100, "discard"), (100, None)])
def test_retry_keep_policy_or_unchanged_payload_reuses_checkpoints(workflow, item_count, policy):
    configure_tasks(item_count)
    assert Workflow.objects.retry(checkpoints=policy) == 1
    drain()
    assert (workflow.wait(0).status, get_charges()) == ("completed", [100])


def test_retry_without_policy_clears_earlier_policy(workflow):
    workflow.retry(checkpoints="discard").cancel()
    drain()
    workflow.retry()
    drain()
    assert (workflow.wait(0).status, get_charges()) == ("failed", [100])


def test_retry_unknown_policy_raises(workflow):
    with pytest.raises(InvalidOption, match="checkpoints"):
        workflow.retry(checkpoints="reuse")


def test_admin_retry_discard_policy_runs_checkpoint_again(workflow, admin_client):
    data = {"action": "retry", "_selected_action": workflow.id, "confirmed": "1", "checkpoints": "discard"}
    admin_client.post(reverse(f"admin:{Workflow._meta.app_label}_workflow_changelist"), data)
    drain()
    assert get_charges() == [100, 10]


def test_api_retry_discard_policy_runs_checkpoint_again(workflow):
    Workflow.objects.update(tenant="acme")
    Api().post(f"workflows/{workflow.id}/retry", {"checkpoints": "discard"}, 204)
    drain()
    assert get_charges() == [100, 10]


def test_replay_rollback_with_changed_payload_repeatedly_never_repeats_checkpoint():
    configure_tasks(100, fails=True)
    flow = Flow("refund").step("count", count_items, rollback=echo)
    flow.step("ship", echo, after="count", rollback=bill_items.prepare(Ref("count.total")))
    workflow = flow.wait_for("approval").start()
    drain()
    workflow.cancel()
    drain()
    configure_tasks(10)
    workflow.retry()
    drain()
    workflow.cancel()
    drain()
    DeadLetter.objects.get(replayed_at=None).replay()
    drain()
    assert "checkpoints='discard'" in workflow.steps.get(name="ship").rollback_error
    assert get_charges() == [100]
