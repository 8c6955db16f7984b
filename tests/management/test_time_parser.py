from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from django_flowq.db import clock
from django_flowq.exceptions import InvalidOption
from django_flowq.management import time_parser
from django_flowq.management.console import format_duration

pytestmark = [pytest.mark.once, pytest.mark.django_db]


@pytest.mark.parametrize(
    "text", ["5400", "90m", " 1H30M ", "1.5 hours", "1 hour, 30 mins", "1h and 30m", "01:30:00", "pt1h30m"]
)
def test_parse_duration_accepts_each_format(text):
    assert time_parser.parse_duration("--x", text) == 5400


@pytest.mark.parametrize(
    "text", ["", "-5m", "1:30", "3M", "1,5h", "1,000s", "2 months", "1h30", "9999999w", "P"]
)
def test_parse_duration_with_ambiguous_text_raises(text):
    with pytest.raises(InvalidOption, match="--x"):
        time_parser.parse_duration("--x", text)


@given(st.integers(1, 10**8))
def test_format_duration_round_trips(seconds):
    assert 0.95 * seconds <= time_parser.parse_duration("--x", format_duration(seconds)) <= seconds


@pytest.mark.parametrize(
    "text",
    [
        "2027-01-31 14:00",
        "2027-01-31t20:00:00z",
        "2027-01-31T21:00+01:00",
        "2027-01-31 14:00:00 CST",
        "2027/1/31  20:00 UTC",
        "31.01.2027 14:00",
        "1/31/2027 2:00 PM",
        "31 jan 2027 21:00 +0100",
        "January 31st, 2027 at 2pm",
    ],
)
def test_parse_timestamp_accepts_each_format(text):
    assert time_parser.parse_timestamp("--x", text) == datetime(2027, 1, 31, 20, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "is_future", "hours"),
    [
        ("2h", False, -2),
        ("2h", True, 2),
        ("In 2 hours", False, 2),
        ("2 hours ago", True, -2),
        ("NOW", True, 0),
    ],
)
def test_parse_timestamp_with_duration_is_relative_to_now(text, is_future, hours):
    assert (
        abs(
            time_parser.parse_timestamp("--x", text, is_future=is_future)
            - clock.now()
            - timedelta(hours=hours)
        ).total_seconds()
        < 60
    )


def test_parse_timestamp_with_day_name_starts_at_midnight():
    assert (
        time_parser.parse_timestamp("--x", "Yesterday")
        < time_parser.parse_timestamp("--x", "today")
        <= clock.now()
    )
    assert time_parser.parse_timestamp("--x", "tomorrow 00:00") > clock.now()


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("01/02/2027", "2027-01-02 or 2027-02-01"),
        ("2027-11-07 01:30", "clocks change"),
        ("2027-03-14 02:30", "clocks change"),
        ("2027-01-31 14:00 IST", "zone 'ist'"),
        ("2027-02-30", "cannot read"),
        ("2027-01-31-05:00", "cannot read"),
        ("in 2h ago", "cannot read"),
        ("1M 2d", "minutes or months"),
        ("14:30", "cannot read"),
        ("30", "needs a unit"),
        ("0001-01-01", "year"),
    ],
)
def test_parse_timestamp_with_ambiguous_text_raises(text, expected_error):
    with pytest.raises(InvalidOption, match=expected_error):
        time_parser.parse_timestamp("--x", text)
