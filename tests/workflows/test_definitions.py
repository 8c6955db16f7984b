"""No test here has a database, so each also shows that nothing was stored."""

import re

import msgspec
import pytest

from django_flowq import Flow, InvalidOption, InvalidWorkflow, Ref
from django_flowq.tasks.redaction import Redactor
from django_flowq.workflows import conditions, validation
from django_flowq.workflows.definition import FanOut, FlowDefinition, StepDefinition, build_call_from_json
from django_flowq.workflows.display import describe_step
from tests.workflows.tasks import double, echo, pay, record

pytestmark = pytest.mark.once


def build_flow(work=echo, **options):
    return (
        Flow("w", context={"seed": 1})
        .step("a", echo)
        .step("aside", echo)
        .step("b", work, after="a", **options)
    )


def build_nested_flow(levels, width=1):
    flow = Flow.chain("inner", echo)
    for _ in range(levels):
        flow = Flow.chain("outer", *[flow] * width)
    return flow


def build_recursive_flow():
    flow = Flow("w")
    return flow.step("a", flow)


def build_cycle(*names):
    flow = Flow("w").step("tail", echo, after=names[0])
    for name, earlier in zip(names, (names[-1], *names), strict=False):
        flow.step(name, echo, after=earlier)
    return flow


def build_negation(times):
    condition = Ref("a") > 1
    for _ in range(times):
        condition = ~condition
    return condition


INVALID_FLOWS = [
    (lambda: Flow("w"), "expected 1 to 10,000 steps"),
    (lambda: Flow.chain("w", *[echo.prepare()] * 10_001), "expected 1 to 10,000 steps"),
    (lambda: build_nested_flow(8, width=50), "expected 1 to 10,000 steps"),
    (lambda: build_nested_flow(9), "more than 8 levels"),
    (build_recursive_flow, "contains itself"),
    (lambda: Flow("w").step("a", echo).step(" a ", echo), "duplicate step name 'a'"),
    (lambda: Flow("w").step("charge", echo).step("b", echo, after="Charg"), "Did you mean 'charge'?"),
    (lambda: build_cycle("a", "b", "c"), "cycle: a -> b -> c -> a."),
    (lambda: build_cycle("a"), "cycle: a -> a."),
    (lambda: Flow("w").step("", echo), "non-empty"),
    (lambda: Flow("w").step("_parent", echo), "reserved"),
    (lambda: Flow("w").step("a", echo, after=5), "expected a list of names"),
    (lambda: build_flow(print), "step 'b': call: expected task.prepare"),
    (lambda: build_flow(record), "argument 'label' is missing"),
    (lambda: build_flow(double), "give the step a fan_out"),
    (lambda: build_flow(echo, fan_out=Ref("a")), "no argument 'item'"),
    (lambda: build_flow(double.prepare(1), fan_out=Ref("a")), "so the call must not"),
    (lambda: build_flow(double, fan_out=[1, 2]), "expected a Ref to a list"),
    (lambda: build_flow(double, fan_out=FanOut("a", max_items=100_001)), "from 0 to 100,000"),
    (lambda: build_flow(build_nested_flow(0), fan_out=Ref("a")), "only a task can fan out"),
    (lambda: build_flow(echo.prepare(Ref("aside.x"))), "'aside', which is not upstream of 'b'"),
    (lambda: build_flow(echo.prepare(Ref("b"))), "not upstream"),
    (lambda: build_flow(echo.prepare(Ref("sed"))), "Did you mean 'seed'?"),
    (lambda: build_flow(echo.prepare(Ref("a..x"))), "non-empty"),
    (lambda: build_flow(echo.prepare(Ref("_parent.a"))), "names no step"),
    (lambda: build_flow(Flow.chain("c", echo.prepare(Ref("_parent.aside")))), "not upstream of 'b'"),
    (lambda: build_flow(rollback=echo.prepare(Ref("aside"))), "rollback argument 'value'"),
    (lambda: build_flow(when=Ref("aside") > 1), "not upstream"),
    (lambda: build_flow(when=True), "A condition compares a Ref"),
    (lambda: build_flow(when=Ref("a") > [1]), "needs a number or text"),
    (lambda: build_flow(when=Ref("a").is_in("abc")), "needs a list"),
    (lambda: build_flow(when=Ref("a") > Ref("seed")), "must be a constant"),
    (lambda: build_flow(when=1 < Ref("a") < 5), "Write &, | and ~"),
    (lambda: build_flow(when=build_negation(5_000)), "at most 32 levels"),
    (lambda: build_flow(on_failure="skipp"), "Did you mean 'skip'?"),
    (lambda: build_flow(echo.using(idempotency_key="k")), "Give the key to start()"),
    (lambda: Flow.chain("w", echo, timeout=0), "above zero"),
    (lambda: Flow.chain("w", echo, context={"x": object()}), "context: cannot be stored"),
    (lambda: Flow.chain("w", echo, on_failed=pay), "receives only the workflow"),
]


@pytest.mark.parametrize(("build", "message"), INVALID_FLOWS, ids=[message for _, message in INVALID_FLOWS])
def test_start_invalid_flow_raises_naming_cause(build, message):
    with pytest.raises(InvalidWorkflow, match=re.escape(message)):
        build().start()


def test_chain_generates_unique_step_names():
    flow = Flow.chain("w", echo, echo, Flow.chain("echo_2", echo), record.prepare("x"))
    steps = flow.definition().steps
    assert [(step.name, step.after) for step in steps] == [
        ("echo", []),
        ("echo_2", ["echo"]),
        ("echo_2_2", ["echo_2"]),
        ("record", ["echo_2_2"]),
    ]


def test_describe_json_definition_redacts_secrets():
    when = {"all": [{"path": "cards", "op": "exists"}, {"not": {"path": "cards.0", "op": "eq", "value": 1}}]}
    step = StepDefinition(
        "pay",
        build_call_from_json(pay, {"card": "4242"}, item_key="cents"),
        when=conditions.parse_condition(when),
        fan_out=FanOut("cards", "cents", 5),
        rollback=build_call_from_json(pay, {"card": "4242"}, refs={"cents": "pay.results.0"}),
    )
    outer = StepDefinition("sub", child=FlowDefinition("child", (step,)), payload={"cards": []})
    stored = msgspec.to_builtins(validation.validate_definition(FlowDefinition("w", (outer,))).steps[0])
    (described,) = describe_step(stored, Redactor())["child"]["steps"]
    assert "4242" in str(stored) and "4242" not in str(described)
    assert (described["when"], described["rollback"]["refs"]) == (when, {"cents": "pay.results.0"})


@pytest.mark.parametrize(
    "when",
    [{}, [], {"path": "a", "all": []}, {"path": "a", "op": "near"}, {"pth": "a"}, {"any": {"path": "a"}}],
)
def test_parse_malformed_condition_raises(when):
    with pytest.raises(InvalidOption, match="when"):
        conditions.parse_condition(when)
