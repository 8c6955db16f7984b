"""Annotations, decorators and models as ordinary projects write them."""

import functools
import sys
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated, Literal, NotRequired, Optional, TypedDict, TypeVar
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pytest
from asgiref.sync import markcoroutinefunction
from django.db.models import TextChoices
from django.db.models.signals import post_init

from django_flowq import InvalidOption, Job, Unique, task, testing
from django_flowq.tasks import registry
from tests.app.models import Entry, Person
from tests.jobs.tasks import echo
from tests.tasks.test_arguments import BERLIN, define_task_taking, round_trip_argument

pytestmark = pytest.mark.django_db

NOON = datetime(2030, 7, 1, 12, tzinfo=BERLIN)
T = TypeVar("T")
type Timestamp = datetime
type Many[T] = list[T]


class Plan(TextChoices):
    FREE = "free"


class Charge(msgspec.Struct):
    cents: int


class DatedCharge(Charge):
    at: datetime


class Receipt(TypedDict):
    at: NotRequired[datetime]


@dataclass
class Statement:
    at: datetime
    by_account: dict[int, Decimal]


@attrs.define
class Booking:
    at: datetime


def round_trip_result(annotation, value):
    def handler():
        return value

    handler.__annotations__ = {"return": annotation}
    task(name="returning")(handler).enqueue()
    return testing.run_next().return_value


@pytest.mark.parametrize("round_trip", [round_trip_argument, round_trip_result])
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Optional[Decimal], Decimal("1.10")),  # noqa: UP045
        (Literal["a", "b"], "b"),
        (Plan, Plan.FREE),
        (Annotated[datetime, "when"], NOON),
        (Decimal | int, Decimal("3")),
        (Decimal | int, 3),
        (Timestamp, NOON),
        (list[Timestamp], [NOON]),
        (Many[datetime], [NOON]),
        (Booking, Booking(NOON)),
        (Receipt, {"at": NOON}),
        (DatedCharge, DatedCharge(5, NOON)),
        (Statement, Statement(NOON, {7: Decimal("1.10")})),
        (Statement | None, Statement(NOON, {7: Decimal("1.10")})),
    ],
    ids=lambda item: repr(item)[:30],
)
def test_common_annotation_round_trips(round_trip, annotation, value):
    assert repr(round_trip(annotation, value)) == repr(value)


@pytest.mark.parametrize("round_trip", [round_trip_argument, round_trip_result])
def test_union_of_models_with_equal_keys_round_trips(round_trip):
    person, entry = Person.objects.create(id=5), Entry.objects.create(id=5)
    for value in (person, entry, 5):
        assert round_trip(Person | Entry | int, value) == value


@pytest.mark.parametrize("round_trip", [round_trip_argument, round_trip_result])
def test_optional_model_with_uuid_key_round_trips(round_trip):
    job = echo.using(run_after=3600).enqueue()
    assert round_trip(Job | None, job) == job


def test_prepare_model_argument_runs_no_model_code(django_assert_num_queries):
    def snapshot_fields(instance, **_):
        instance.before = (instance.label, instance.data)

    entry = Entry.objects.create(label="paid")
    post_init.connect(snapshot_fields, Entry)
    try:
        with django_assert_num_queries(0):
            define_task_taking(Entry).prepare(entry)
        assert round_trip_argument(Entry, entry).before[0] == "paid"
    finally:
        post_init.disconnect(snapshot_fields, Entry)


def decorate_without_wraps(func):
    def wrapper(*args, **kwargs):
        return func(*args, **kwargs)

    return wrapper


def test_task_under_decorator_without_wraps_raises():
    with pytest.raises(InvalidOption, match=r"functools\.wraps"):
        task(decorate_without_wraps(lambda: None))


def test_enqueue_superseded_closure_raises():
    def make_task(action):
        @task
        def handler():
            return action

        return handler

    charge, refund = make_task("charge"), make_task("refund")
    with pytest.raises(InvalidOption, match="name="):
        charge.enqueue()
    refund.enqueue()
    assert testing.run_next().return_value == "refund"


def test_task_rejects_method_and_accepts_static_method():
    with pytest.raises(InvalidOption, match="is a method"):

        class Refused:
            @task
            def send(self, copies=1): ...

    class Mailer:
        @task
        @staticmethod
        def send(copies: int) -> int:
            return copies

    Mailer().send.enqueue(2)
    assert testing.run_next().return_value == 2


def test_run_sync_wrapper_returning_coroutine_dead_letters():
    async def charge() -> int:
        return 1

    wrapper = functools.wraps(charge)(decorate_without_wraps(charge))
    task(wrapper).enqueue()
    assert "none of its work was done" in testing.run_next().dead_letter.message
    task(markcoroutinefunction(wrapper)).enqueue()
    assert testing.run_next().return_value == 1


def test_key_function_reads_model_from_write_database(settings):
    @task(unique=Unique(key=lambda entry: entry.label))
    def handler(entry: Entry): ...

    first, second = (Entry.objects.create(label="same") for _ in range(2))
    settings.DATABASE_ROUTERS = [SimpleNamespace(db_for_read=lambda model, **_: "a replica that lags")]
    assert handler.enqueue(first) == handler.enqueue(second)


def test_task_with_undefined_annotation_runs():
    source = "def handler(value: NotImported, at: datetime) -> NotImported: return [value, str(at.tzinfo)]"
    exec(compile(source, "<handler>", "exec"), globals(), defined := {})
    task(defined["handler"]).enqueue(1, NOON)
    assert testing.run_next().return_value == [1, "Europe/Berlin"]


def test_time_keeps_zone_and_date_keeps_type(db):
    @task
    def opens(day: datetime | date, at: time) -> tuple[datetime | date, str]:
        return day, str(datetime.combine(day, at))

    opens.enqueue(date(2030, 1, 2), time(9, tzinfo=ZoneInfo("Asia/Tokyo")))
    assert testing.run_next().return_value == (date(2030, 1, 2), "2030-01-02 09:00:00+09:00")


@pytest.mark.parametrize(
    "representations",
    [("100", "100.00", "1E+2"), ("0", "-0.0", "0E-8"), ("1E-7", "0.00000010"), ("1E+999999999",)],
)
def test_unique_key_is_equal_for_equal_decimals(db, representations):
    @task(unique=Unique(key="amount"))
    def refund(amount: Decimal): ...

    assert len({refund.enqueue(Decimal(item)).id for item in representations}) == 1
    assert not refund.enqueue(Decimal(1)).is_duplicate


def test_find_task_retries_failed_import_after_delay(tmp_path, monkeypatch, caplog):
    (tmp_path / "needs_a_service.py").write_text(
        "import os\nfrom django_flowq import task\nos.environ['SERVICE']\n@task\ndef call(): ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "tasks", {})
    monkeypatch.setattr(registry, "_import_after", {})
    find = functools.partial(registry.find_task, "needs_a_service.call", {"module": "needs_a_service"})
    assert (find(), find(), caplog.text.count("Could not import")) == (None, None, 1)

    monkeypatch.setenv("SERVICE", "up")
    registry._import_after["needs_a_service"] -= registry.IMPORT_RETRY_SECONDS
    assert find() is sys.modules.pop("needs_a_service").call
