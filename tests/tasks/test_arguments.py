import enum
import math
import typing
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from django.contrib.auth.base_user import AbstractBaseUser
from django.contrib.auth.models import AnonymousUser
from django.utils.functional import SimpleLazyObject
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy
from hypothesis import given
from hypothesis import strategies as st

from django_flowq import InvalidPayload, Job, json_codec, task, testing
from django_flowq.tasks.factory import define_task
from tests.app.models import Entry, Person
from tests.jobs.tasks import add, echo

BERLIN = ZoneInfo("Europe/Berlin")
received = []


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Line:
    price: Decimal
    tags: list[str] = field(default_factory=list)


@dataclass
class Visit:
    who: Person
    at: datetime
    lines: list[Line]


@dataclass
class Tree:
    at: datetime
    children: list[Tree]


class Stamp(typing.TypedDict):
    at: datetime


def define_task_taking(annotation):
    def handler(value):
        received.append(value)

    handler.__annotations__ = {"value": annotation}
    return task(name="taking")(handler)


def round_trip_argument(annotation, value):
    job = define_task_taking(annotation).enqueue(value)
    assert testing.run_next().status == "completed", job.wait(0).error
    return received.pop()


def build_nested_list(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (UUID, uuid4()),
        (Decimal, Decimal("1.10")),
        (Colour, Colour.RED),
        (date, date(2030, 1, 31)),
        (timedelta, timedelta(days=1, microseconds=5)),
        (bytes, b"\x00\xff"),
        (int, 10**40),
        (float, 1e23),
        (dict[int, str], {2: "b", 1: "a"}),
        (tuple[int, str], (1, "a")),
        (set[int], {1}),
        (Line, Line(Decimal("0.10"), ["x"])),
        (datetime, datetime(2030, 1, 1, 12)),
        (datetime, datetime(2030, 1, 1, 12, tzinfo=UTC)),
        (datetime, datetime(2030, 1, 1, 12, tzinfo=timezone(timedelta(hours=5, minutes=30)))),
        (datetime, datetime(2030, 7, 1, 12, tzinfo=BERLIN)),
        (datetime, datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN)),
        (datetime | None, None),
        (datetime | str, "soon"),
        (Decimal | str, "text"),
        (dict[str, list[datetime]], {"b": [datetime(2030, 1, 1, tzinfo=BERLIN)], "a": []}),
        (Stamp, {"at": datetime(2030, 1, 1, tzinfo=BERLIN)}),
        (Tree, Tree(datetime(2030, 1, 1, tzinfo=BERLIN), [Tree(datetime(2031, 1, 1, tzinfo=BERLIN), [])])),
        (typing.Any, {"z": 1, "a": {"long key": 1e23, "b": "\\u0000 \U0001f600"}}),
        ("NotImportedHere", {"plain": True}),
        (object, [1]),
        (typing.Any, build_nested_list(99)),
    ],
    ids=lambda item: repr(item)[:40] if not isinstance(item, UUID) else "uuid",
)
def test_enqueue_typed_argument_is_received_unchanged(db, annotation, value):
    assert repr(round_trip_argument(annotation, value)) == repr(value)


def test_enqueue_safe_or_lazy_string_is_received_as_str(db):
    for value in (mark_safe("<b>"), gettext_lazy("Yes")):
        for annotation in (str, typing.Any):
            received_value = round_trip_argument(annotation, value)
            assert (type(received_value), received_value) == (str, str(value))


@pytest.mark.parametrize("annotation", [Person, Person | None, AbstractBaseUser, "Person"])
def test_enqueue_model_instance_is_refetched_by_key(db, annotation):
    person = Person.objects.create(username="old")
    Person.objects.update(username="new")
    assert round_trip_argument(annotation, SimpleLazyObject(lambda: person)).username == "new"


def test_enqueue_nested_model_instances_are_stored_as_keys(db):
    person = Person.objects.create(username="a")
    visit = Visit(person, datetime(2030, 1, 1, tzinfo=BERLIN), [Line(Decimal(1))])
    assert repr(round_trip_argument(list[Visit], [visit])) == repr([visit])
    assert Job.objects.filter(payload__value__0__who=person.pk).exists()


def test_run_with_deleted_row_dead_letters_naming_model_and_key(db):
    entry = Entry.objects.create(id=77)
    define_task_taking(Entry).enqueue(entry)
    entry.delete()
    letter = testing.run_next().dead_letter
    assert letter.reason == "non_retryable"
    assert "argument 'value': app.Entry with key 77 does not exist" in letter.message


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (float, math.nan, "Out of range float"),
        (float | None, math.inf, "Out of range float"),
        (typing.Any, {"x": [math.nan]}, "Out of range float"),
        (str, "a\x00b", "NUL"),
        (str, "\ud800", "surrogate"),
        (float, 2**60 + 1, "expected an instance of float, got int"),
        (Decimal, "1.10", "expected an instance of Decimal, got str"),
        (int, "7", "Expected `int`, got `str`"),
        (int, 10**5000, "digits"),
        (datetime, date(2030, 1, 1), "expected an instance of datetime"),
        (typing.Any, object(), "type object cannot be stored"),
        (typing.Any, Entry(id=1), "not saved"),
        (Entry, Entry(), "not saved"),
        (Entry, 1, "expected an instance of Entry"),
        (Person, AnonymousUser(), "got AnonymousUser"),
        (typing.Any, build_nested_list(101), "nested more than 100"),
        (typing.Any, build_nested_list(10_000), "nested more than 100"),
    ],
    ids=lambda item: item if isinstance(item, str) and item.isprintable() else "",
)
def test_enqueue_lossy_value_raises_before_any_query(
    db, django_assert_num_queries, annotation, value, message
):
    with django_assert_num_queries(0), pytest.raises(InvalidPayload, match="argument 'value'") as raised:
        define_task_taking(annotation).enqueue(value)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "argument 'a' is missing"),
        ((1, 2, 3), {}, "takes 2 positional arguments, and got 3"),
        ((1,), {"a": 1}, "argument 'a' is given twice"),
        ((1,), {"B": 1}, "no argument 'B'. Did you mean 'b'"),
    ],
)
def test_enqueue_signature_mismatch_raises(args, kwargs, message):
    with pytest.raises(InvalidPayload, match=message):
        add.enqueue(*args, **kwargs)


def test_enqueue_oversized_payload_raises(configure):
    configure(MAX_PAYLOAD_BYTES=100)
    with pytest.raises(InvalidPayload, match="MAX_PAYLOAD_BYTES"):
        echo.enqueue("é" * 50)


def test_run_passes_every_parameter_kind(db):
    @task
    def handler(first: int, /, second: Colour = Colour.RED, *rest: Decimal, flag: bool = False, **others):
        received.append((first, second, rest, flag, others))

    handler.enqueue(1, Colour.RED, Decimal(2), flag=True, extra=[1])
    handler.enqueue(5)
    testing.drain(raise_errors=True)
    assert received[-2:] == [
        (1, Colour.RED, (Decimal(2),), True, {"extra": [1]}),
        (5, Colour.RED, (), False, {}),
    ]


def test_run_after_signature_change_dead_letters_and_can_be_replayed(db):
    @task(name="changing")
    def handler(old: int):
        return old

    before = handler.func
    handler.enqueue(1)

    @task(name="changing")
    def handler(new: int):
        return new

    letter = testing.run_next().dead_letter
    assert "no argument 'old'" in letter.message
    task(name="changing")(before)
    letter.replay()
    assert testing.run_next().return_value == 1


def test_return_value_is_decoded_by_annotation(db):
    @task
    def visit() -> Visit:
        return Visit(Person.objects.create(), datetime(2030, 1, 1, tzinfo=BERLIN), [Line(Decimal("2.50"))])

    visit.enqueue()
    value = testing.run_next().return_value
    assert (value.who, value.at.tzinfo, value.lines) == (
        Person.objects.get(),
        BERLIN,
        [Line(Decimal("2.50"))],
    )


@pytest.mark.parametrize(
    "value", [object(), math.nan, "\x00", build_nested_list(10_000), "é" * 2_500_000], ids=type
)
def test_run_with_unstorable_result_dead_letters_without_retry(db, value):
    task(name="unstorable")(lambda: value).enqueue()
    job = testing.run_next()
    assert (job.status, job.runs) == ("failed", 1)
    assert "return value cannot be stored" in job.dead_letter.message


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters() | st.sampled_from('\\"u0[{')),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@pytest.mark.long
@pytest.mark.once
@given(json_values)
def test_encode_json_value_round_trips_or_raises(value):
    arguments = define_task(lambda value: None, {}).definition.arguments
    try:
        encoded = arguments.encode({"value": value})
    except InvalidPayload:
        assert any(mark in repr(value) for mark in ("nan", "inf", "\\x00", "\\ud"))
    else:
        assert repr(arguments.decode(*encoded)["value"]) == repr(value)


@pytest.mark.once
@given(st.integers(90, 110), st.text('[]{}"\\', max_size=30))
def test_encode_depth_limit_ignores_brackets_in_strings(depth, noise):
    value = noise
    for _ in range(depth):
        value = {noise: value}
    if depth > json_codec.MAX_DEPTH:
        with pytest.raises(ValueError, match="nested"):
            json_codec.encode(value)
    else:
        assert json_codec.decode(json_codec.encode(value)) == value
