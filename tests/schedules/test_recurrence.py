from datetime import UTC, datetime, timedelta
from itertools import islice, takewhile
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from django_flowq import InvalidOption
from django_flowq.schedules import cron, recurrence, save
from django_flowq.schedules.recurrence import Recurrence
from tests.schedules.tasks import tick

pytestmark = pytest.mark.once

START = datetime(2030, 1, 1, tzinfo=UTC)
BERLIN = ZoneInfo("Europe/Berlin")
ZONES = ["UTC", "Europe/Berlin", "America/Santiago", "Australia/Lord_Howe", "Asia/Kolkata"]


def get_first_occurrences(expression, count=12):
    return list(islice(cron.iterate_occurrences(cron.validate_cron("cron", expression), "UTC", START), count))


def get_occurrences_between(expression, zone, start, end):
    found = cron.iterate_occurrences(expression, zone, start.astimezone(UTC) - timedelta(microseconds=1))
    return list(takewhile(lambda timestamp: timestamp < end, found))


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("  0   9 * *\tMon-FRI\n", "0 9 * * 1-5"),
        ("0 9 * January,july Monday", "0 9 * 1,7 1"),
        ("0 9 * * sat-sun", "0 9 * * 0,6"),
        ("0, 30 9 * * *", "0,30 9 * * *"),
        ("0 0 9 * * *", "0 9 * * *"),
        ("0 0 9 ? * tue *", "0 9 * * 2"),
        (" @Daily ", "0 0 * * *"),
        ("@midnight", "0 0 * * *"),
        ("@hourly", "0 * * * *"),
        ("@weekly", "0 0 * * sun"),
        ("@monthly", "0 0 1 * *"),
        ("@yearly", "0 0 1 jan *"),
        ("@annually", "0 0 1 jan *"),
    ],
)
def test_validate_cron_accepts_common_spellings(typed, plain):
    assert get_first_occurrences(typed) == get_first_occurrences(plain)


def test_six_field_expression_starts_with_seconds():
    assert [f"{occurrence:%H:%M:%S}" for occurrence in get_first_occurrences("10,40 */5 * * * *", 3)] == [
        "00:00:10",
        "00:00:40",
        "00:05:10",
    ]


def test_leap_day_expression_is_valid():
    assert [occurrence.year for occurrence in get_first_occurrences("0 0 29 2 *", 2)] == [2032, 2036]


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("* * * *", "has 4"),
        ("61 * * * *", "minute"),
        ("61 * * * * *", "second"),
        ("0 0 30 2 *", "day-of-month"),
        ("0 0 */20 * mon#2", "never fire"),
        ("0 0 9 * * * 2031", "year"),
        ("@reboot", "@daily"),
        ("*/0 * * * *", "minute"),
        ("", "non-empty"),
        ("\x00 * * * *", "printable"),
        (5, "string"),
        ("1," * 500 + "1 * * * *", "at most 255"),
    ],
)
def test_validate_invalid_expression_names_cause(expression, cause):
    with pytest.raises(InvalidOption, match=f"^cron: .*{cause}"):
        cron.validate_cron("cron", expression)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("0 12 * * ? *", "ambiguous: AWS"),
        ("0 12 ? * 2 *", "ambiguous: AWS"),
        ("0 12 * * ? 2031", "ambiguous: AWS"),
        ("? 12 * * *", "ambiguous: . is valid only"),
        ("0 0 12 ? * 2-6", "'2-6' is ambiguous"),
        ("0 0 12 ? * 6L *", "'6l' is ambiguous"),
        ("*/90 * * * *", "minute step './90' exceeds"),
        ("0 0/36 * * *", "hour step '0/36' exceeds"),
        ("0 22-2 * * *", "hour range '22-2' .* '22-23,0-2'"),
        ("0 9 * * Fri-Mon", "day-of-week range 'fri-mon' .* 'fri-sat,sun-mon'"),
        ("0 9 1 jun,nov-feb *", "month range 'nov-feb' .* 'nov-dec,jan-feb'"),
    ],
)
def test_validate_ambiguous_expression_names_cause(expression, message):
    with pytest.raises(InvalidOption, match=message):
        cron.validate_cron("cron", expression)


@pytest.mark.parametrize(
    "expression",
    [
        "0 0 12 * * ?",
        "0 0 12 ? * mon#2",
        "0 0 12 ? * 0-4",
        "0 12 ? * 2",
        "*/60 */24 * * *",
        "0 0 */32,1-7 * 1",
    ],
)
def test_validate_unambiguous_expression_is_accepted(expression):
    assert cron.validate_cron("cron", expression) == expression


def test_stored_ambiguous_expression_keeps_its_occurrences():
    stored = Recurrence("0 12 * * ? *", None, "UTC")
    assert stored.get_next_occurrence(START, START) == START + timedelta(minutes=12)
    assert cron.describe_cron(stored.cron) == cron.describe_cron("12 * * * *")


FIELDS = st.sampled_from(
    [
        "*",
        "*",
        "*",
        "*",
        "*/7",
        "1",
        "5",
        "2-4",
        "1,31",
        "l",
        "lw",
        "5l",
        "mon#5",
        "feb",
        "0",
        "7",
        "?",
        "3/2",
        "4-2",
        ",",
        "-",
        "l/2",
        "é",
        "²l",
    ]
)


@given(st.lists(FIELDS, min_size=5, max_size=6).map(" ".join))
def test_random_expression_is_rejected_or_has_runs_and_description(expression):
    try:
        schedule = save.build_schedule("any", tick, cron=expression)
    except InvalidOption as error:
        assert error.option == "cron"
    else:
        assert len(set(schedule.next_runs(3))) == 3
        assert not schedule.description.startswith(schedule.cron)


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("expression", ["30 2 * * *", "0 12 * * *", "0 0 * * *", "15 30 2 * * *"])
def test_daily_expression_matches_once_per_day_across_clock_changes(expression, zone):
    local = ZoneInfo(zone)
    runs = get_occurrences_between(
        expression, zone, datetime(2030, 1, 1, tzinfo=local), datetime(2031, 1, 1, tzinfo=local)
    )
    assert len(runs) == len({occurrence.astimezone(local).date() for occurrence in runs}) == 365


@pytest.mark.parametrize(("month", "day", "hours"), [(10, 27, 25), (3, 31, 23)])
def test_hourly_expression_follows_day_length(month, day, hours):
    midnight = datetime(2030, month, day, tzinfo=BERLIN)
    assert (
        len(get_occurrences_between("@hourly", "Europe/Berlin", midnight, midnight + timedelta(days=1)))
        == hours
    )


def test_iteration_from_repeated_hour_does_not_repeat_occurrence():
    timestamp = datetime(2030, 10, 27, 2, 15, fold=1, tzinfo=BERLIN).astimezone(UTC)
    assert next(cron.iterate_occurrences("30 2 * * *", "Europe/Berlin", timestamp)).day == 28


@given(
    rule=st.sampled_from(["*/20 * * * *", "0,30 2 * * *", "10,50 30 1-3 * * *", "@hourly", 1234.5]),
    change=st.sampled_from([datetime(2030, 3, 30, 22, tzinfo=UTC), datetime(2030, 10, 26, 22, tzinfo=UTC)]),
    gaps=st.lists(st.integers(1, 9_000), min_size=1, max_size=12),
)
def test_each_occurrence_is_due_once_for_any_dispatch_times(rule, change, gaps):
    recurrence_rule = (
        Recurrence(rule, None, "Europe/Berlin") if isinstance(rule, str) else Recurrence("", rule, "UTC")
    )
    upcoming, now, fired = recurrence_rule.get_next_occurrence(change, change), change, []
    for gap in gaps:
        now += timedelta(seconds=gap)
        if upcoming <= now:
            latest = recurrence.get_due_occurrences(recurrence_rule, "one", upcoming, now)
            due, upcoming = recurrence.get_due_occurrences(recurrence_rule, "all", upcoming, now)
            assert latest == (due[-1:], upcoming)
            fired += due
    expected = takewhile(lambda timestamp: timestamp <= now, recurrence_rule.iterate_after(change, change))
    assert fired == [timestamp for timestamp in expected if timestamp > change]


def test_dispatch_within_tolerance_misses_no_occurrence():
    due, _ = recurrence.get_due_occurrences(
        Recurrence("", 0.5, "UTC"), "none", START, START + timedelta(seconds=1.2)
    )
    assert len(due) == 3


@pytest.mark.parametrize(
    ("rule", "description"),
    [
        ({"cron": "0 2 * * *", "timezone": "europe/berlin"}, "At 02:00 every day (Europe/Berlin)"),
        ({"cron": "*/10 * * * * *", "timezone": UTC}, "Every 10th second of every minute (UTC)"),
        ({"every": timedelta(hours=1)}, "Every hour"),
        ({"every": 90}, "Every 90 seconds"),
        ({"every": 0.5}, "Every 0.5 seconds"),
    ],
)
def test_description_states_rule(rule, description):
    assert save.build_schedule("any", tick, **rule).description == description
