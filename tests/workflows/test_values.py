from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from django.db import transaction
from hypothesis import example, given, settings
from hypothesis import strategies as st

from django_flowq import Flow, InvalidOption, InvalidWorkflow, Job, Ref, Step, Workflow, task
from django_flowq.testing import drain
from django_flowq.workflows import conditions
from django_flowq.workflows.context import get_contexts
from tests.app.models import Entry
from tests.workflows.support import get_statuses, run
from tests.workflows.tasks import (
    clear_failures,
    echo,
    get_recorded_labels,
    inject_failures,
    read_context,
    record_item,
)

pytestmark = pytest.mark.django_db

BERLIN = ZoneInfo("Europe/Berlin")
NOON = datetime(2030, 1, 1, 12, tzinfo=BERLIN)
ORDER_ID = UUID(int=7)


class Color(Enum):
    RED = "red"
    BLUE = 2


@dataclass(frozen=True)
class Line:
    amount: Decimal
    note: object = None


@task
def return_item(item):
    return item


@task
def describe_arguments(item=None, result=None) -> str:
    return repr((item, result))


@task
def return_text_as_decimal() -> Decimal:
    return "1.50"


@task
def double_amount(amount: Decimal):
    return amount * 2


NAMES = st.text("ab", max_size=2)
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False, allow_infinity=False),
    NAMES,
    st.decimals(-(10**6), 10**6, places=2),
    st.dates(),
    st.datetimes(datetime(2000, 1, 1), datetime(2030, 1, 1)).map(lambda value: value.replace(fold=0)),
    st.just(NOON),
    st.timedeltas(),
    st.uuids(),
    st.binary(max_size=3),
    st.sampled_from(Color),
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(NAMES | st.integers(0, 9), inner, max_size=3),
        st.frozensets(SCALARS, max_size=1),
        st.builds(Line, st.just(Decimal("1.10")), inner),
    ),
    max_leaves=5,
)


@pytest.mark.long
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(VALUES, VALUES)
@example(Decimal("19.90"), (NOON, {1: Color.BLUE}))
def test_value_through_every_workflow_route_keeps_its_type(value, other):
    child = Flow("child", context={"own": other}).step("copy", echo.prepare(Ref("_parent.value")))
    flow = Flow("routes", context={"value": value, "items": [value, other]})
    flow.step("argument", echo.prepare(value)).wait_for("early", after="argument").wait_for("late")
    flow.step("ref", echo.prepare(Ref("argument")), after="argument")
    flow.step("index", echo.prepare(Ref("items.-1")))
    flow.step("default", echo.prepare(Ref("absent", default=value)))
    flow.step(
        "fan", return_item, fan_out=Ref("items"), rollback=describe_arguments.prepare(result=Ref("fan"))
    )
    flow.step("gathered", echo.prepare(Ref("fan.results.1")), after="fan")
    flow.step("child", child, rollback=describe_arguments.prepare(value, Ref("child.own")))
    flow.step("seen", read_context.prepare("late"), after="late", when=Ref("late") == other)
    flow.wait_for("never")
    expected = {
        **dict.fromkeys(("value", "argument", "early", "ref", "default"), value),
        **dict.fromkeys(("late", "index", "gathered", "seen"), other),
        "items": [value, other],
        "fan": {"results": [value, other]},
        "child": {"own": other, "copy": value},
    }
    with transaction.atomic():
        workflow = flow.start()
        workflow.send("early", value)
        workflow.send("late", other)
        drain()
        assert repr(sorted(workflow.context.items())) == repr(sorted(expected.items()))
        workflow.cancel()
        rollback_arguments = [(value, value), (other, other), (value, other)]
        assert sorted(job.result for job in drain()) == sorted(map(repr, rollback_arguments))
        transaction.set_rollback(True)


@pytest.mark.parametrize("filler_length", [0, 70_000], ids=["small", "large"])
@pytest.mark.parametrize("key", ["line", "result", None])
def test_handler_context_holds_typed_values(filler_length, key):
    line = Line(Decimal("1.50"), Entry.objects.create(label="row"))
    flow = Flow("typed", context={"line": line, "filler": "x" * filler_length})
    flow.step("result", echo.prepare(Ref("line"))).step("seen", read_context.prepare(key), after="result")
    seen = run(flow).context["seen"]
    assert ([seen] * 2 if key else [seen["line"], seen["result"]]) == [line, line]


def test_context_with_deleted_row_stays_readable():
    kept, deleted = (Entry.objects.create(label=label) for label in ("kept", "deleted"))
    workflow = Flow.chain("rows", echo, context={"rows": [kept, deleted]}).start()
    Entry.objects.filter(id=deleted.id).delete()
    assert (workflow.context["rows"], workflow.context["rows"][0].label) == ([kept, deleted], "kept")


def test_context_with_unknown_class_fails_only_its_readers():
    flow = Flow("moved", context={"line": Line(Decimal(1)), "count": 3})
    workflow = flow.step("a", read_context.prepare("count")).start()
    stored = Workflow.objects.filter(id=workflow.id)
    stored.update(context_types=stored.get().context_types.replace(":Line", ":Removed"))
    assert [job.result for job in drain()] == [3]


def test_stored_values_and_http_contexts_are_plain_json():
    workflow = run(Flow("plain", context={"id": ORDER_ID}).step("a", echo.prepare(Line(Decimal("1.50")))))
    expected = {"id": str(ORDER_ID), "a": {"amount": "1.50", "note": None}}
    assert get_contexts([workflow.id]) == {workflow.id: expected}
    assert workflow.steps.get().result == expected["a"]


def test_ref_to_plain_result_is_decoded_by_the_parameter_annotation():
    flow = (
        Flow("text").step("a", return_text_as_decimal).step("b", double_amount.prepare(Ref("a")), after="a")
    )
    assert run(flow).context["b"] == Decimal("3.00")


def test_unstorable_value_is_refused_before_any_query(django_assert_num_queries):
    workflow = Flow("waits").wait_for("go").start()
    with django_assert_num_queries(0):
        with pytest.raises(InvalidOption, match=r"message: .*\['at'\].* object"):
            workflow.send("go", {"at": object()})
        with pytest.raises(InvalidWorkflow, match="expected keys of type str, got 1"):
            Flow.chain("keys", echo, context={1: "a"}).start()
        with pytest.raises(InvalidWorkflow, match="argument 'value': cannot be stored"):
            Flow.chain("default", echo.prepare(Ref("absent", default=object()))).start()


def test_retry_of_items_without_descriptors_repeats_no_completed_item():
    inject_failures("item 2")
    workflow = run(
        Flow("fan", context={"items": [Decimal(1), Decimal(2)]}).step(
            "all", record_item, fan_out=Ref("items")
        )
    )
    # As jobs that the previous release created.
    Job.objects.update(payload_types=None)
    clear_failures()
    workflow.retry()
    drain()
    assert get_recorded_labels() == ["item 1", "item 2"]


QUOTE = {
    "zero": Decimal("0.00"),
    "tenth": Decimal("0.10"),
    "amounts": (Decimal("1.0"), Decimal("2.50")),
    "at": NOON,
    "day": date(2030, 1, 1),
    "delay": timedelta(seconds=90),
    "id": ORDER_ID,
    "color": Color.RED,
    "tags": {8, 16, 0},
    "stock": {7: 1},
    "line": Line(Decimal("9.50")),
    "text": "10.0",
}
TRUE_CONDITIONS = [
    Ref("quote.zero") == 0,
    ~Ref("quote.zero"),
    Ref("quote.zero").is_in([5, 0]),
    Ref("quote.zero") == "0.00",
    Ref("quote.tenth") == 0.1,
    Ref("quote.tenth") >= 0.1,
    Ref("quote.amounts").contains(2.5),
    Ref("quote.amounts") == [1, Decimal("2.5")],
    Ref("quote.at").is_in([NOON.astimezone(UTC)]),
    Ref("quote.at") > datetime(2030, 1, 1, 10, 30, tzinfo=UTC),
    Ref("quote.at") > date(2030, 1, 1),
    Ref("quote.at") > "2029",
    Ref("quote.day") < date(2030, 1, 2),
    Ref("quote.delay") < timedelta(seconds=100),
    Ref("quote.id") == ORDER_ID,
    Ref("quote.id") == str(ORDER_ID),
    Ref("quote.color") == Color.RED,
    Ref("quote.color") == "red",
    Ref("quote.tags") == {0, 16, 8},
    Ref("quote.stock").contains(7),
    Ref("quote.line.amount") < 10,
    Ref("quote.text").is_in([Decimal(10)]),
    Ref("quote.tax", default=Decimal("0.0")) == 0,
    conditions.parse_condition({"path": "quote.at", "op": "lt", "value": "2030-01-01T11:30:00Z"}),
]


def test_conditions_compare_typed_values_by_value():
    flow = Flow("typed").step("quote", echo.prepare(QUOTE))
    for index, condition in enumerate(TRUE_CONDITIONS):
        flow.step(f"true_{index}", echo, after="quote", when=condition)
        flow.step(f"false_{index}", echo, after="quote", when=~condition)
    workflow = run(flow.step("bill", echo, after="quote", when=Ref("quote.zero") != 0))
    completed = [name for name, status in get_statuses(workflow).items() if status == "completed"]
    assert workflow.error is None
    assert completed == ["quote", *(f"true_{index}" for index in range(len(TRUE_CONDITIONS)))]


def test_condition_on_result_without_descriptor_keeps_comparing_text():
    flow = Flow("stored").step("quote", echo.prepare(Decimal("0.00"))).wait_for("go", after="quote")
    workflow = flow.step("bill", echo, after="go", when=Ref("quote") != "0").start()
    drain()
    Step.objects.update(result_types=None)
    workflow.send("go")
    drain()
    assert (workflow.context["quote"], get_statuses(workflow)["bill"]) == ("0.00", "completed")
