"""Geometry and labels of the stacked bar charts in chart.html, for the overview and failure analysis."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from django_flowq.templatetags.flowq_admin import format_local_time, format_number

HEIGHT = 100
_MIN_SEGMENT_HEIGHT = 1.5
_AXIS_MAXIMA_SECONDS = (2, 4, 10, 20, 60, 120, 240, 600, 1200, 3600, 7200, 14_400, 43_200, 86_400)


class Series(NamedTuple):
    label: str
    variant: str
    values: Sequence[float]


class Segment(NamedTuple):
    variant: str
    y: float
    height: float


class Bar(NamedTuple):
    tooltip: str
    segments: list[Segment]


@dataclass(frozen=True)
class Chart:
    title: str
    bars: list[Bar]
    y_labels: list[str]
    x_labels: list[str]
    legend: list[tuple[str, str]]


def build_chart(
    title: str,
    starts: Sequence[datetime],
    series: Sequence[Series],
    *,
    format_seconds: Callable[[float], str] | None = None,
) -> Chart:
    """Build one bar for each of `starts`. Values are counts, or seconds if `format_seconds` is given."""
    format_value = format_seconds or format_number
    columns = list(zip(*(data_series.values for data_series in series), strict=True))
    max_total = max(map(sum, columns), default=0)
    axis_max = _round_seconds(max_total) if format_seconds else _round_up(max(max_total, 2))
    spans_days = bool(starts) and starts[-1] - starts[0] > timedelta(hours=12)
    times = [format_local_time(start, "%b %d %H:%M" if spans_days else "%H:%M") for start in starts]
    bars = []
    for time, column in zip(times, columns, strict=True):
        segments, y = [], float(HEIGHT)
        for data_series, value in zip(series, column, strict=True):
            if value > 0:
                height = max(_MIN_SEGMENT_HEIGHT, HEIGHT * value / axis_max)
                y -= height
                segments.append(Segment(data_series.variant, round(max(y, 0), 1), round(height, 1)))
        summary = ", ".join(
            f"{format_value(value)} {data_series.label}"
            for data_series, value in zip(series, column, strict=True)
        )
        bars.append(Bar(f"{time}: {summary}", segments))
    return Chart(
        title,
        bars,
        y_labels=[format_value(axis_max), format_value(axis_max / 2), "0"],
        x_labels=times and [times[0], times[len(times) // 2], times[-1]],
        legend=[
            (
                data_series.variant,
                f"{format_value(max(data_series.values, default=0))} {data_series.label} at worst",
            )
            if format_seconds
            else (data_series.variant, f"{format_value(sum(data_series.values))} {data_series.label}")
            for data_series in series
        ],
    )


def _round_up(value: float) -> float:
    """Round `value` up to an axis maximum whose half is also a round number."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 4, 6, 8, 10) if step * power >= value)


def _round_seconds(seconds: float) -> float:
    if seconds <= 1:
        return _round_up(max(seconds, 0.01))
    return next(
        (axis_max for axis_max in _AXIS_MAXIMA_SECONDS if axis_max >= seconds), None
    ) or 86_400 * _round_up(seconds / 86_400)
