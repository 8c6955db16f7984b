"""A value is decoded with the type that it was encoded with, or is rejected before any query."""

import enum
import sys
import typing
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, NewType, TypedDict
from uuid import UUID

import attrs
import msgspec
import pydantic
import pytest
from django.db.models import IntegerChoices
from django.http import QueryDict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rest_framework import serializers

from django_flowq import InvalidOption, InvalidPayload, Job, json_codec, register_codec, testing
from django_flowq.models import Checkpoint
from django_flowq.tasks.factory import define_task
from django_flowq.values import codec, descriptors
from django_flowq.values.conversions import make_lazy_instance
from tests.app.models import Entry, Person
from tests.tasks.test_arguments import BERLIN, Colour, Line, Tree, define_task_taking, round_trip_argument
from tests.tasks.test_declarations import NOON, Plan, round_trip_result

type Swapped[A, B] = tuple[B, A]
type Same[T] = T
type Listed[T = Decimal] = list[T]
type Rotated[First, *Rest] = tuple[*Rest, First]
type Json = int | str | list[Json] | dict[str, Json] | None
AccountId = NewType("AccountId", UUID)


class Level(IntegerChoices):
    LOW = 1


class Rate(enum.Enum):
    STANDARD = Decimal("0.19")


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: Decimal
    y: int


class Span(NamedTuple):
    start: datetime
    days: int


class Totals(TypedDict):
    net: Decimal
    count: int


class Card(msgspec.Struct, rename="camel", tag=True):
    credit_limit: Decimal


class Packed(msgspec.Struct, array_like=True, tag=True):
    amount: Decimal


@dataclass
class Box[T]:
    content: T


@dataclass
class DiscountedLine(Line):
    discount: Decimal = Decimal(0)


@dataclass(frozen=True)
class Derived:
    net: Decimal
    gross: Decimal = field(init=False, default=Decimal(1))


@dataclass
class Doubling:
    amount: int

    def __post_init__(self):
        self.amount *= 2


@attrs.define
class Account:
    _balance: Decimal


class Invoice(pydantic.BaseModel):
    total: Decimal = pydantic.Field(alias="grandTotal")
    due: date | None = None


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Slug(str):
    pass


register_codec(Fraction, encode=str, decode=Fraction)


def describe(value):
    """`value` with the class of every part, in a form that compares by equality."""
    if isinstance(value, Mapping):
        return type(value), [(describe(key), describe(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(describe(item)) for item in value)
    if isinstance(value, list | tuple):
        return type(value), [describe(item) for item in value]
    if isinstance(value, datetime | time):
        return type(value), value.isoformat(), getattr(value.tzinfo, "key", None)
    if isinstance(value, Box):
        return Box, describe(value.content)
    return type(value), value.pk if isinstance(value, Entry | Person) else repr(value)


def make_instance(model, key):
    instance = model(pk=key)
    instance._state.adding = False
    return instance


texts = st.text(st.characters(codec="utf-8", exclude_characters="\x00"), max_size=4) | st.sampled_from(
    ["1", "1.50", "red", "2030-01-31", "2030-01-31T09:00:00Z"]
)
decimals = st.decimals(allow_nan=False)
zones = st.sampled_from([None, UTC, BERLIN])
HASHABLE = {
    int: st.integers(),
    float: st.floats(allow_nan=False, allow_infinity=False),
    str: texts,
    Decimal: decimals,
    UUID: st.uuids(),
    date: st.dates(),
    datetime: st.datetimes(datetime(1800, 1, 1), datetime(2200, 1, 1), timezones=zones),
    timedelta: st.timedeltas(),
    bytes: st.binary(max_size=4),
    Colour: st.just(Colour.RED),
    Level: st.just(Level.LOW),
    Plan: st.just(Plan.FREE),
}
LEAVES = {
    **HASHABLE,
    bool: st.booleans(),
    type(None): st.none(),
    time: st.times(timezones=zones),
    Rate: st.just(Rate.STANDARD),
    Access: st.just(Access.READ | Access.WRITE),
    Path: st.just(Path("/srv/a b.csv")),
    Slug: st.builds(Slug, texts),
    Fraction: st.fractions(),
    AccountId: st.uuids(),
    Literal["red", 1]: st.sampled_from(["red", 1]),
    Annotated[int, msgspec.Meta(ge=0)]: st.integers(0),
    Json: st.sampled_from([1, [{"a": ["1"]}]]),
    Entry: st.builds(make_instance, st.just(Entry), st.integers(1, 3)),
    Person: st.builds(make_instance, st.just(Person), st.integers(1, 3)),
    Line: st.builds(Line, decimals) | st.builds(DiscountedLine, decimals),
    Tree: st.just(Tree(NOON, [Tree(NOON, [])])),
    Point: st.builds(Point, decimals, st.integers()),
    Span: st.just(Span(NOON, 2)),
    Totals: st.fixed_dictionaries({"net": decimals, "count": st.integers()}),
    Card: st.builds(Card, decimals),
    Packed: st.builds(Packed, decimals),
    Derived: st.builds(Derived, decimals),
    Account: st.builds(Account, decimals),
    Invoice: st.builds(Invoice, grandTotal=st.decimals(0, 100, places=2)),
}


@st.composite
def draw_annotation(draw, depth=2):
    """An annotation, and a strategy for the values that it allows."""
    if not depth or draw(st.integers(0, 3)) == 0:
        return draw(st.sampled_from(list(LEAVES.items())))
    (a, first), (b, second) = draw(draw_annotation(depth - 1)), draw(draw_annotation(depth - 1))
    key, keys = draw(st.sampled_from(list(HASHABLE.items())))
    lists, dicts = st.lists(first, max_size=3), st.dictionaries(keys, first, max_size=2)
    forms = [
        (Any, first),
        ("NotImported", first),
        (typing.Union[a, b], first | second),  # noqa: UP007
        (Annotated[a, "note"], first),
        (Same[a], first),
        (list, lists),
        (list[a], lists),
        (Sequence[a], lists | lists.map(tuple)),
        (tuple[a, ...], lists.map(tuple)),
        (tuple[a, b], st.tuples(first, second)),
        (Swapped[a, b], st.tuples(second, first)),
        (Rotated[a, b, int], st.tuples(second, st.integers(), first)),
        (set[key], st.sets(keys, max_size=2)),
        (frozenset[key], st.frozensets(keys, max_size=2)),
        (dict[key, a], dicts),
        (frozendict[key, a], dicts.map(frozendict)),
        (Mapping[key, a], dicts | dicts.map(OrderedDict)),
        (Box[a], st.builds(Box, first)),
    ]
    return draw(st.sampled_from(forms))


def define_handler(annotation):
    def handler(value): ...

    handler.__annotations__ = {"value": annotation, "return": annotation}
    return define_task(handler, {}).definition


seeded = settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.mark.long
@pytest.mark.once
@seeded
@given(st.data())
def test_encode_value_of_annotated_type_decodes_with_its_type(data):
    """Without the `db` fixture, any query fails the test."""
    annotation, values = data.draw(draw_annotation())
    value, definition = data.draw(values), define_handler(annotation)
    encoded = definition.arguments.encode({"value": value})
    for worker in (definition, define_handler("NotImported")):
        assert describe(worker.arguments.decode(*encoded, make_lazy_instance)["value"]) == describe(value)


@pytest.mark.long
@pytest.mark.once
@seeded
@given(st.data())
def test_encode_value_under_any_annotation_keeps_its_type_or_is_refused(data):
    definition = define_handler(data.draw(draw_annotation())[0])
    value = data.draw(data.draw(draw_annotation())[1])
    text, types = definition.results.encode(value)
    result = codec.decode(json_codec.decode(text), types, definition.results._converter, make_lazy_instance)
    assert describe(result) == describe(value)
    try:
        encoded = definition.arguments.encode({"value": value})
    except InvalidPayload as error:
        assert "argument 'value'" in str(error)
    else:
        assert describe(definition.arguments.decode(*encoded, make_lazy_instance)["value"]) == describe(value)


@pytest.mark.parametrize("round_trip", [round_trip_argument, round_trip_result])
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Any, [("a", 1)]),
        (Any, {1: Decimal("1.10"), "at": NOON}),
        (dict, {"counts": Counter("aab"), "groups": defaultdict(list, a=[1])}),
        (float, 1),
        (Decimal | str, "1.50"),
        (Decimal | str, Decimal("1.50")),
        (datetime | str, "2030-01-31T09:00:00Z"),
        (Invoice, Invoice(grandTotal="1.10")),
        (Path, Path("/srv/report.csv")),
        (Any, frozendict(a=1)),
        (Any, Fraction(1, 3)),
        (Line, DiscountedLine(Decimal(1), discount=Decimal("0.5"))),
    ],
    ids=lambda item: repr(item)[:30],
)
def test_job_with_typed_value_delivers_same_type(db, round_trip, annotation, value):
    assert describe(round_trip(annotation, value)) == describe(value)


def test_enqueue_stores_plain_json_and_descriptor_only_for_typed_values(db):
    person = Person.objects.create()
    define_task_taking(Any).enqueue_many(
        {"value": item} for item in (person, {"n": [1]}, Decimal("1.10"), NOON)
    )
    rows = list(Job.objects.order_by("id").values_list("payload", "payload_types"))
    assert [payload["value"] for payload, _ in rows] == [person.pk, {"n": [1]}, "1.10", NOON.isoformat()]
    assert [types is None for _, types in rows] == [False, True, False, False]
    assert Job.objects.filter(payload__value=person.pk).count() == 1


@pytest.mark.parametrize(
    ("annotation", "raw", "expected"),
    [
        (Swapped[Decimal, int], [1, "2"], (1, Decimal(2))),
        (list[Swapped[str, int]], [[1, "a"]], [(1, "a")]),
        (Listed, ["2"], [Decimal(2)]),
        (Box[datetime], {"content": "2030-07-01T12:00:00[Europe/Berlin]"}, Box(NOON)),
        (list[Invoice], [{"grandTotal": "1.10"}], [Invoice(grandTotal="1.10")]),
        (PurePosixPath, "/srv", PurePosixPath("/srv")),
        (Path | str, "/srv", "/srv"),
        (Fraction | None, "1/3", Fraction(1, 3)),
        (Decimal | str, "1.50", "1.50"),
    ],
    ids=lambda item: repr(item)[:30],
)
def test_decode_without_descriptor_follows_annotation(annotation, raw, expected):
    assert describe(
        define_task_taking(annotation).prepare_json({"value": raw}).typed_arguments["value"]
    ) == describe(expected)


def test_enqueue_alias_with_reordered_parameters_keeps_model_position(db):
    person = Person.objects.create()
    assert round_trip_argument(Swapped[Person, int], (7, person)) == (7, person)


def test_enqueue_dict_for_pydantic_parameter_validates_it_as_model(db):
    assert round_trip_argument(Invoice, {"grandTotal": Decimal("1.10")}) == Invoice(grandTotal="1.10")
    with pytest.raises(InvalidPayload, match="grandTotal"):
        define_task_taking(Invoice).enqueue({"total amount": 1})


def test_enqueue_serializer_data_delivers_plain_dict(db):
    class Name(serializers.Serializer):
        name = serializers.CharField()

    assert describe(round_trip_argument(Any, Name([{"name": "a"}], many=True).data)) == describe(
        [{"name": "a"}]
    )


def make_local_record():
    @dataclass
    class Local:
        amount: Decimal

    return Local(Decimal(1))


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Any, [("a", object())], r"at \[0\]\[1\]: a value of type object"),
        (list[Line], [Line("cheap")], r"at \[0\]\['price'\]: "),
        (Entry, make_instance(Person, 1), "expected an instance of Entry, got Person"),
        (Sequence[str], "text", "Expected `array`"),
        (Any, {(1, 2): "a"}, "key of type tuple"),
        (Any, {1: "a", "1": "b"}, "same JSON text"),
        (Any, Doubling(1), "Doubling would not arrive equal"),
        (Login, Login(password="secret"), "Login would not arrive equal"),
        (Any, QueryDict("a=1&a=2"), "QueryDict"),
        (Any, make_local_record(), "could not import .*Local"),
        (Totals, {"net": Decimal(1)}, "count"),
        (Annotated[int, msgspec.Meta(ge=0)], -1, ">= 0"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_enqueue_unsupported_value_names_path_and_cause(annotation, value, message):
    with pytest.raises(InvalidPayload, match=f"argument 'value': .*{message}"):
        define_task_taking(annotation).enqueue(value)


def test_enqueue_local_class_named_by_annotation_delivers_it(db):
    record = make_local_record()
    assert round_trip_argument(type(record), record) == record


@pytest.mark.parametrize("cls", [dict, Decimal, Entry, "Fraction"])
def test_register_codec_for_builtin_form_is_refused(cls):
    with pytest.raises(InvalidOption, match="cls"):
        register_codec(cls, encode=str, decode=str)


@pytest.mark.parametrize("round_trip", [round_trip_argument, round_trip_result])
def test_job_with_composite_or_uuid_key_instance_fetches_row(db, round_trip):
    job = define_task_taking(Any).using(run_after=3600).enqueue(None)
    checkpoint = Checkpoint.objects.create(job=job, name="a")
    assert round_trip(Any, [job, checkpoint]) == [job, checkpoint]


@pytest.fixture
def load_module(tmp_path, monkeypatch):
    """Write a module and import it, in place of any earlier version."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        sys.modules.pop(name, None)
        return import_module(name)

    yield load
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


BILLING = """
from typing import TYPE_CHECKING
from django_flowq import task
if {condition}:
    from decimal import Decimal
    from tests.app.models import Person
@task
{keyword}def bill(customer: Person, amount: Decimal) -> Decimal:
    return amount * len(customer.username)
"""


@pytest.mark.parametrize("keyword", ["", "async "])
@pytest.mark.parametrize("condition", ["True", "TYPE_CHECKING"])
def test_job_after_imports_move_under_type_checking_gets_same_values(db, load_module, condition, keyword):
    bill = load_module("billing", BILLING.format(condition=condition, keyword=keyword)).bill
    bill.enqueue(Person.objects.create(username="ab"), Decimal("19.90"))
    load_module("billing", BILLING.format(condition="TYPE_CHECKING", keyword=keyword))
    assert repr(testing.run_next().return_value) == "Decimal('39.80')"


def test_job_with_annotation_of_failing_lazy_import_completes(db, load_module):
    source = """
from django_flowq import task
lazy from only_on_workers import Tensor
@task
def predict(weights: Tensor | list[int]) -> Tensor:
    return sum(weights)
"""
    load_module("inference", source).predict.enqueue([1, 2])
    job = testing.run_next()
    assert (job.runs, job.return_value) == (1, 3)


RECORD = "from dataclasses import dataclass\n@dataclass\nclass {name}:\n    amount: object\n"


@pytest.mark.parametrize(("module", "name"), [("moved_orders", "Order"), ("old_orders", "Purchase")])
def test_decode_after_class_is_moved_or_renamed_uses_annotation(load_module, module, name):
    old = load_module("old_orders", RECORD.format(name="Order")).Order
    encoded = define_handler(list[old]).arguments.encode({"value": [old(Decimal(1))]})
    load_module("old_orders", "")
    new = getattr(load_module(module, RECORD.format(name=name)), name)
    assert define_handler(list[new]).arguments.decode(*encoded) == {"value": [new(Decimal(1))]}


@pytest.mark.parametrize(
    ("annotation", "sent", "replacement", "expected"),
    [
        (Decimal | int, Decimal(1), 2, 2),
        (Any, (Decimal(1), 2), ["a", "b", "c"], ["a", "b", "c"]),
        (Any, Line(Decimal(1)), "text", "text"),
        (datetime, NOON, "2030-01-01T00:00:00+00:00", datetime(2030, 1, 1, tzinfo=UTC)),
        (Entry | Person, make_instance(Entry, 1), ["app.Person", 1], make_instance(Person, 1)),
    ],
    ids=["number", "length", "record", "zone", "model"],
)
def test_decode_with_stale_descriptor_follows_payload(annotation, sent, replacement, expected):
    arguments = define_handler(annotation).arguments
    payload, types = json_codec.encode({"value": replacement}), arguments.encode({"value": sent})[1]
    assert describe(arguments.decode(payload, types, make_lazy_instance)["value"]) == describe(expected)


def test_descriptor_of_long_list_is_short_and_holds_no_data():
    rows = [
        {"4111-1111": Decimal(number), "note": None if number % 2 else "x"} for number in range(1, 999, 2)
    ]
    types = codec.encode([rows, [Decimal(5), None] * 500]).types
    assert len(types) < 300
    assert "4111" not in types


def test_descriptor_select_and_compose_need_no_decoding():
    text, types = codec.encode({"n": 1, "lines": [Point(Decimal(2), 3)], "invoice": Invoice(grandTotal="4")})
    members = []
    for path in (["n"], ["lines", 0, 0], ["invoice", "grandTotal"]):
        raw, member_types = json_codec.decode(text), types
        for key in path:
            raw, member_types = raw[key], descriptors.select(member_types, raw, key)
        members.append((raw, member_types))
    raws, member_types = zip(*members, strict=True)
    composed = descriptors.compose_dict({"all": descriptors.compose_list(member_types)})
    assert describe(codec.decode({"all": list(raws)}, composed)) == describe(
        {"all": [1, Decimal(2), Decimal(4)]}
    )


def test_decode_of_large_floats_avoids_slow_parser(monkeypatch):
    monkeypatch.setattr(json_codec, "_decode", None)
    numbers = [1e308, -1.5e290, 1.5] * 200
    assert define_handler(list[float]).arguments.decode(*codec.encode({"value": numbers})) == {
        "value": numbers
    }
