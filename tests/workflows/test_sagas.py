import pytest

from django_flowq import DeadLetter, Flow, InvalidState, Ref
from django_flowq.testing import drain, run_next
from tests.app.models import Entry
from tests.workflows import tasks
from tests.workflows.support import claim, finish, get_statuses, run
from tests.workflows.tasks import (
    clear_failures,
    echo,
    get_recorded_labels,
    inject_failures,
    record,
    record_item,
)

pytestmark = pytest.mark.django_db


def add_step(flow, name, after=(), **options):
    rollback = record.prepare(f"undo {name}", Ref(name))
    return flow.step(name, record.prepare(name, f"{name} id"), after=after, rollback=rollback, **options)


def build_order_flow(**options):
    flow = add_step(add_step(Flow("order", **options), "reserve"), "charge", "reserve")
    flow.step("pack", record.prepare("pack"), after="charge")
    return add_step(flow, "ship", "pack")


def test_halt_rolls_back_in_reverse_before_finalizing():
    inject_failures("ship")
    workflow = build_order_flow(on_failed=tasks.record_alert).start()
    for _ in range(5):
        run_next()
    workflow.refresh_from_db()
    assert (workflow.status, workflow.is_stopping, workflow.finished_at) == ("running", True, None)
    assert list(get_statuses(workflow).values()) == ["rolling_back", "rolled_back", "completed", "failed"]
    with pytest.raises(InvalidState, match="still stopping"):
        workflow.retry()
    assert workflow.cancel()
    drain()
    assert get_recorded_labels()[3:] == ["undo charge", "undo reserve", "alert for order, failed"]
    assert Entry.objects.get(label="undo charge").data == {"value": "charge id"}


@pytest.mark.parametrize("by_replay", [False, True])
def test_retry_after_rollback_reruns_steps_in_order(by_replay):
    inject_failures("ship")
    workflow = run(build_order_flow())
    clear_failures()
    assert DeadLetter.objects.get().replay() is None if by_replay else workflow.retry()
    drain()
    assert get_recorded_labels()[5:] == ["reserve", "charge", "ship"]
    assert DeadLetter.objects.get().replay_job == workflow.steps.get(name="ship").job
    assert workflow.wait(0).status == "completed"


def test_step_completing_after_cancel_is_rolled_back_first():
    workflow = build_order_flow().start()
    run_next()
    running = claim()
    workflow.cancel()
    drain()
    assert (workflow.status, get_recorded_labels()) == ("running", ["reserve"])
    finish(running)
    drain()
    assert (workflow.wait(0).status, get_recorded_labels()[1:]) == (
        "cancelled",
        ["charge", "undo charge", "undo reserve"],
    )


def test_timeout_rolls_back_with_retries():
    flow = Flow("slow", timeout=5).step("a", echo, rollback=tasks.flaky.prepare("undone"))
    workflow = flow.wait_for("never", after="a").start()
    drain(advance=True)
    assert (workflow.wait(0).status, get_recorded_labels()) == ("failed", ["undone"])
    assert workflow.steps.first().jobs.get(traits__rollback=True).attempts.count() == 3


def test_partial_failure_rolls_nothing_back():
    inject_failures("b")
    assert run(add_step(add_step(Flow("w"), "a"), "b", "a", on_failure="skip")).status == "partially_failed"
    assert get_recorded_labels() == ["a"]


def test_failed_rollback_is_reported_blocks_no_other_and_can_be_replayed():
    inject_failures("ship", "undo charge")
    workflow = run(build_order_flow(on_failed=tasks.record_alert))
    assert (workflow.status, workflow.failed_rollbacks) == ("failed", 1)
    assert workflow.error.endswith("ship is broken\nRollback failed for step 'charge'.")
    charge = workflow.steps.get(name="charge")
    assert (charge.status, charge.rollback_error) == (
        "rollback_failed",
        "PermanentError: undo charge is broken",
    )
    clear_failures()
    assert DeadLetter.objects.get(job__step=charge).replay().get_traits().get("rollback")
    with pytest.raises(InvalidState, match="replayed rollback"):
        workflow.retry()
    drain()
    assert get_recorded_labels()[3:] == ["undo reserve", "alert for order, failed", "undo charge"]
    assert (workflow.wait(0).failed_rollbacks, get_statuses(workflow)["charge"]) == (0, "rolled_back")
    assert "Rollback" not in workflow.error


def test_retry_does_not_repeat_step_whose_rollback_failed():
    inject_failures("ship", "undo charge")
    workflow = run(build_order_flow())
    clear_failures()
    assert DeadLetter.objects.all().replay() == 2
    drain()
    assert (workflow.wait(0).status, workflow.error, get_recorded_labels()[4:]) == (
        "completed",
        None,
        ["reserve", "ship"],
    )


def test_rollback_with_absent_ref_is_dead_lettered():
    inject_failures("c")
    flow = add_step(Flow("w"), "a").step("b", echo, after="a", rollback=echo.prepare(Ref("b.id")))
    workflow = run(flow.step("c", record.prepare("c"), after="b"))
    assert get_statuses(workflow) == {"a": "rolled_back", "b": "rollback_failed", "c": "failed"}
    assert "Ref('b.id')" in DeadLetter.objects.get(job__step__name="b").message


def test_rollback_follows_completion_order_of_whole_tree():
    inject_failures("last")
    flow = Flow("parent").step("sub", add_step(add_step(Flow("child"), "one"), "two", "one"))
    workflow = run(add_step(add_step(flow, "between"), "last", ["sub", "between"]))
    done = get_recorded_labels()[:3]
    assert done.index("between") < done.index("two")
    assert get_recorded_labels()[3:] == [f"undo {name}" for name in reversed(done)]
    assert (get_statuses(workflow)["sub"], workflow.children.get().status) == ("rolled_back", "cancelled")
    clear_failures()
    workflow.retry()
    drain()
    assert sorted(get_recorded_labels()[6:]) == ["between", "last", "one", "two"]
    assert workflow.children.get().status == workflow.wait(0).status == "completed"


def test_retry_reruns_child_rolled_back_by_parent_step():
    inject_failures("last")
    flow = Flow("parent").step(
        "sub", Flow.chain("child", record.prepare("inner")), rollback=record.prepare("undo")
    )
    workflow = run(flow.step("last", record.prepare("last"), after="sub"))
    clear_failures()
    workflow.retry()
    drain()
    assert get_recorded_labels() == ["inner", "undo", "inner", "last"]


def test_fan_out_rollback_receives_each_completed_item_and_result():
    inject_failures("item 3", "undo 2")
    flow = Flow("w", context={"items": [1, 2, 3]})
    undo = record_item.prepare(label="undo", value=Ref("all"))
    workflow = run(flow.step("all", record_item, fan_out=Ref("items"), rollback=undo))
    assert (get_recorded_labels(), Entry.objects.get(label="undo 1").data) == (
        ["item 1", "item 2", "undo 1"],
        {"value": 2},
    )
    clear_failures()
    workflow.retry()
    drain()
    assert (get_recorded_labels()[3:], workflow.context["all"]) == (
        ["item 1", "item 3"],
        {"results": [2, 4, 6]},
    )


def test_fan_out_rollback_without_item_receives_all_results():
    inject_failures("item 2")
    flow = Flow("w", context={"items": [1, 2]})
    run(
        flow.step(
            "all", record_item, fan_out=Ref("items"), rollback=record.prepare("undo", Ref("all.results"))
        )
    )
    assert Entry.objects.get(label="undo").data == {"value": [2, None]}


def test_rollback_discards_checkpoints():
    workflow = Flow("w").step("a", tasks.run_two_checkpoints, rollback=echo).wait_for("never").start()
    drain()
    workflow.cancel()
    drain()
    workflow.retry()
    drain()
    assert get_recorded_labels() == ["first part", "second part"] * 2


def test_retry_reevaluates_condition_on_rolled_back_step():
    inject_failures("last")
    flow = add_step(Flow("w"), "charge").step("kept", echo, after="charge")
    flow.step("review", echo, after="kept", when=Ref("charge") == "other")
    flow.step("settled", echo, after="kept", when=Ref("kept"))
    workflow = run(flow.step("last", record.prepare("last"), after=["review", "settled"]))
    after_retry = get_statuses(workflow.retry())
    assert (after_retry["review"], after_retry["settled"]) == ("pending", "skipped")


@pytest.mark.parametrize(
    ("rollback", "expected"),
    [(tasks.release, ["release a", "release b"]), (tasks.release.prepare("all"), ["release all"])],
    ids=["unfilled", "filled"],
)
def test_rollback_with_optional_item_runs_for_each_item_unless_filled(rollback, expected):
    inject_failures("pay")
    flow = Flow("book", context={"seats": ["a", "b"]})
    flow.step("book", record_item, fan_out=Ref("seats"), rollback=rollback)
    run(flow.step("pay", record.prepare("pay"), after="book"))
    assert sorted(get_recorded_labels("release")) == expected
