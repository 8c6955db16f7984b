from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from django_flowq import Flow, Ref
from django_flowq.testing import drain
from django_flowq.workflows import conditions
from django_flowq.workflows.definition import FanOut
from tests.app.models import Entry
from tests.workflows import tasks
from tests.workflows.support import build_diamond, finish_due_jobs, get_statuses, run
from tests.workflows.tasks import echo, read_context, record, record_item

pytestmark = pytest.mark.django_db


def test_refs_are_decoded_by_parameter_annotations():
    entry = Entry.objects.create(label="row")
    at = "2030-01-01T09:00:00+01:00[Europe/Berlin]"
    flow = Flow("typed", context={"ids": [0, entry.pk]}).step(
        "a.b", echo.prepare({"total": "1.50", "at": at})
    )
    flow.step("use", tasks.typed.prepare(Ref("a.b.total"), Ref("a.b.at"), Ref("ids.-1")), after="a.b")
    flow.step("spare", echo.prepare(Ref("a.b.nothing", default=[1])), after="a.b")
    context = run(flow).context
    assert (context["use"], context["spare"]) == ("Decimal('1.50') Europe/Berlin row", [1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"work": echo.prepare(Ref("a.gone"))}, "Ref('a.gone'), and the context has nothing there"),
        ({"work": record.prepare(Ref("a.big"), Ref("a.big"))}, "MAX_PAYLOAD_BYTES"),
        ({"work": record.prepare(Ref("a.list"))}, "argument 'label'"),
        ({"work": echo, "when": Ref("a.list") > 1}, "cannot test a value of type list"),
        ({"work": record_item, "fan_out": Ref("a.big")}, "needs a list at 'a.big'"),
        ({"work": record_item, "fan_out": FanOut("a.list", max_items=1)}, "2 items, over its max_items of 1"),
    ],
)
def test_start_error_fails_only_its_own_workflow(options, message, configure):
    configure(MAX_PAYLOAD_BYTES=1000)
    flow = Flow("bad").step("a", echo.prepare({"big": "x" * 600, "list": [1, 2]}))
    bad, good = flow.step("b", after="a", **options).start(), build_diamond().start()
    finish_due_jobs()
    drain()
    assert (bad.wait(0).status, good.wait(0).status) == ("failed", "completed")
    assert message in bad.error


VALUES = {
    "n": 5,
    "ok": True,
    "no": 0,
    "none": None,
    "tags": ["x", 1],
    "money": "9.50",
    "at": "2030-01-01T09:00:00Z",
}


def test_conditions_on_json_values_run_or_skip_steps():
    nine_in_berlin = datetime(2030, 1, 1, 9, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    true_conditions = [
        Ref("a.n") == 5.0, Ref("a.n") != 6, Ref("a.n") >= 5, Ref("a.n") < 6, Ref("a.ok"), ~Ref("a.no"),
        Ref("a.no").exists(), Ref("a.tags").contains("x"), Ref("a.n").is_in([4, 5]),
        Ref("a.gone", default=0) != 1,
        Ref("a.money") < 10, Ref("a.money") == Decimal("9.5"), Ref("a.at") > nine_in_berlin,
        Ref("a.no") | Ref("a.ok"), Ref("a.none") == None, Ref("a").contains("n"),  # noqa: E711
    ]  # fmt: skip
    false_conditions = [
        Ref("a.n") > 5, Ref("a.n") <= 4, Ref("a.ok") == 1, Ref("a.none") < 1,
        Ref("a.gone", default=0) > 0, Ref("a.gone", default=False),
        Ref("a.none").exists(), Ref("absent").exists(), Ref("a.tags").contains(True), Ref("a.no"),
        Ref("a.money") > Decimal("10"), (Ref("a.n") > 1) & (Ref("a.n") < 3), Ref("a.tags") == ["x", True],
    ]  # fmt: skip
    flow = Flow("conditions").step("a", echo.prepare(VALUES))
    for number, condition in enumerate(true_conditions + false_conditions):
        flow.step(f"s{number}", echo, after="a", when=condition)
    workflow = run(flow.step("last", echo, after=f"s{len(true_conditions)}"))
    expected = (
        ["completed"] * (1 + len(true_conditions)) + ["skipped"] * len(false_conditions) + ["completed"]
    )
    assert (workflow.status, list(get_statuses(workflow).values())) == ("completed", expected)
    assert set(workflow.steps.filter(status="skipped").values_list("error", flat=True)) == {
        "condition not met"
    }


@pytest.mark.parametrize(
    ("condition", "path"),
    [
        (Ref("quote.totl") > 0, "quote.totl"),
        (Ref("quote.totl") != 0, "quote.totl"),
        (Ref("quote.totl") & Ref("quote.total"), "quote.totl"),
        (~Ref("quote.totl").is_in([1]), "quote.totl"),
        (Ref("order.idd") == 7, "order.idd"),
    ],
    ids=["gt", "ne", "truth", "in", "initial_context"],
)
def test_condition_with_absent_path_fails_its_step(condition, path):
    flow = Flow("typo", context={"order": {"id": 7}}).step("quote", echo.prepare({"total": 5}))
    workflow = run(flow.step("bill", echo, after="quote", when=condition))
    assert (workflow.status, get_statuses(workflow)["bill"]) == ("failed", "failed")
    assert f"Ref({path!r})" in workflow.error


def test_condition_with_optional_absent_path_is_evaluated():
    cases = [
        (Ref("quote.tax", default=3) > 2, "completed"),
        (Ref("absent", default=True), "completed"),
        ((Ref("quote.tax") > 0) | ~Ref("quote.tax").exists(), "completed"),
        (Ref("quote.tax").exists() & (Ref("quote.tax.rate") > 0), "skipped"),
        (Ref("review.score") > 0, "skipped"),
        # The form that HTTP requests and earlier releases store.
        (conditions.parse_condition({"path": "quote.tax", "op": "gt", "value": 0}), "skipped"),
    ]
    flow = Flow("optional").step("quote", echo.prepare({"total": 5}))
    flow.step("review", echo, after="quote", when=Ref("quote.total") > 100)
    for index, (condition, _) in enumerate(cases):
        flow.step(f"s{index}", echo, after="review", when=condition)
    assert list(get_statuses(run(flow)).values())[2:] == [expected for _, expected in cases]


def test_handler_reads_large_context_by_key():
    flow = Flow("large", context={"filler": "x" * 70_000}).step("a", echo.prepare(1))
    flow.step("one", read_context.prepare("a"), after="a").step(
        "async", tasks.read_context_async.prepare("one"), after="one"
    )
    flow.step("sub", Flow.chain("child", read_context), after="async")
    context = run(flow).context
    assert (context["one"], context["async"], context["sub"]["read_context"]["_parent"]["a"]) == (1, 1, 1)
