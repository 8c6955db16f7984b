"""Workflows that both 0.1.2 and the current code define, so they may use only 0.1.2's public API."""

from django_flowq import Flow, Ref
from tests.project import tasks
from tests.upgrade.tasks import echo


def build_flow(name, first_queue, later_queue):
    """Return a workflow with every kind of step. Only its first step is on `first_queue`."""
    later_echo = echo.using(queue_name=later_queue)
    items = [f"{name} item 1", f"{name} item 2"]
    flow = Flow(name, context={"source": "web"})
    flow.step("first", echo.using(queue_name=first_queue).prepare({"count": 2, "items": items}))
    flow.step("taken", later_echo.prepare(Ref("source")), after="first", when=Ref("first.count") > 1)
    flow.step("skipped", later_echo.prepare(0), after="first", when=Ref("first.count") > 2)
    flow.step(
        "fan_out", tasks.record_item.using(queue_name=later_queue), after="first", fan_out=Ref("first.items")
    )
    child = Flow(f"{name} child").step("inner", later_echo.prepare(Ref("_parent.first.count")))
    flow.step("child", child, after="first")
    flow.wait_for("approval", after="first")
    flow.step("last", later_echo.prepare(Ref("approval")), after=["approval", "fan_out"])
    return flow


def build_saga(name, step_queue, rollback_queue):
    """Return a workflow whose second step fails, so that its first step rolls back."""
    rollback = tasks.note.using(queue_name=rollback_queue).prepare(f"{name} rollback")
    flow = Flow(name).step("first", echo.using(queue_name=step_queue).prepare(1), rollback=rollback)
    return flow.step("second", tasks.refuses.using(queue_name=step_queue), after="first")
