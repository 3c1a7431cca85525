"""The regular grid of a time column: timestamps to integer periods, and back."""

import re
from dataclasses import dataclass, field, replace
from datetime import timedelta, timezone
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from evofit.tables.cells import factorize_strings
from evofit.tables.columns import DateColumn
from evofit.tables.dates import parse_compact_dates
from evofit.tables.frames import ParseOptions
from evofit.tables.inference import fit_declared_column
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError, check_count
from evofit.utils.serialization import stored_as

MINUTE = 60_000_000  # microseconds
HOUR, DAY, WEEK = 60 * MINUTE, 1440 * MINUTE, 10080 * MINUTE
_UNITS = {"D": DAY, "h": HOUR, "min": MINUTE, "s": 1_000_000, "ms": 1000, "us": 1}
_MONTH_COUNTS = {"Month": 1, "Quarter": 3, "HalfYear": 6, "Year": 12}
_BUSINESS_SLOTS = [0, 1, 4, 5, 6]  # 1970 began on a Thursday
_FIRST_BUSINESS_DAY, _LAST_BUSINESS_DAY, _LAST_DAY = -1, -2, 31


class Times(NamedTuple):
    """The distinct values of a time column.

    Attributes:
        ticks: microseconds since 1970 on the local clock, or the integers themselves.
        utc_offsets: in microseconds; None unless the values have a time zone.
        time_zone: the zone's name, if the column's type has one.
        date_format: how the values were parsed, if they were text.
    """

    ticks: Array
    is_integer: bool = False
    utc_offsets: Array | None = None
    time_zone: str | None = None
    date_format: DateColumn | None = None


def parse_times(
    cells: pd.Series, options: ParseOptions, date_format: DateColumn | None = None
) -> tuple[Array, Times]:
    """Return each row's index into the distinct times, and those times."""
    name = str(cells.name)
    codes, distinct = pd.factorize(cells)
    if (codes < 0).any():
        raise EvofitError(
            f"time_column {name!r} is empty in {(codes < 0).sum():,} rows of {options.source}, "
            f"first in row {codes.argmin() + 1:,}. Fill or remove those rows."
        )
    codes = codes.astype(np.int32)
    if isinstance(distinct, pd.PeriodIndex):
        distinct = distinct.to_timestamp()
    if isinstance(distinct, pd.DatetimeIndex):
        ticks = distinct.tz_localize(None).as_unit("us").asi8
        if distinct.tz is None:
            return codes, Times(ticks)
        zone = getattr(distinct.tz, "key", None)
        return codes, Times(ticks, False, ticks - distinct.as_unit("us").asi8, zone)
    text_codes, texts = factorize_strings(pd.Series(distinct))
    texts = [texts[code] for code in text_codes]
    are_integers = all(re.fullmatch(r"-?\d{1,18}", text) for text in texts)
    if are_integers and np.isnat(parse_compact_dates(texts)).any():  # unlike 20240301
        return codes, Times(np.array(texts, np.int64), is_integer=True)
    texts = [re.sub(r"^(\d{4})[- ]?[Qq]([1-4])$", _format_quarter, text) for text in texts]
    if date_format is None:
        fitted, _ = fit_declared_column(name, "date", pd.Series(texts), options)
        date_format = cast(DateColumn, fitted)
    dates = date_format.parse_texts(texts, options)
    if (is_invalid := np.isnat(dates.local_times)).any():
        raise EvofitError(
            f"time_column {name!r} must hold dates or integers; got "
            f"{texts[is_invalid.argmax()]!r:.60} in {options.source}."
        )
    has_offset = ~np.isnan(dates.offsets)
    if has_offset.any() != has_offset.all():
        raise EvofitError(
            f"time_column {name!r} mixes times with a UTC offset ({texts[has_offset.argmax()]!r}) "
            f"and without one ({texts[has_offset.argmin()]!r}). Write them all in one way."
        )
    offsets = dates.offsets.astype(np.int64) * MINUTE if has_offset.all() else None
    return codes, Times(dates.local_times.view(np.int64), False, offsets, None, date_format)


def _format_quarter(match: re.Match[str]) -> str:
    return f"{match[1]}-{3 * int(match[2]) - 2:02}"


@dataclass(frozen=True)
class Frequency:
    """A grid of `step` units, through `anchor`.

    Attributes:
        unit: "microsecond", "month" or "integer".
        slots: the grid positions within a week that are periods, such as business days; empty if
            all are.
        month_day: the day of a monthly period, or one of the constants for month ends.
        utc_offset: if not None, the grid is regular in UTC, so that daylight saving changes
            nothing. It gives the local time where `time_zone` is None.
    """

    unit: str = field(metadata=stored_as("unit"))
    step: int = field(metadata=stored_as("step"))
    anchor: int = field(default=0, metadata=stored_as("anchor"))
    slots: list[int] = field(default_factory=list, metadata=stored_as("slots"))
    month_day: int = field(default=1, metadata=stored_as("month_day"))
    time_zone: str | None = field(default=None, metadata=stored_as("time_zone"))
    utc_offset: int | None = field(default=None, metadata=stored_as("utc_offset"))

    @property
    def alias(self) -> str:
        """The pandas frequency string, or a description where pandas has none."""
        if self.unit == "integer":
            return str(self.step)
        if self.unit == "month":
            size, letter = next(p for p in ((12, "Y"), (3, "Q"), (1, "M")) if self.step % p[0] == 0)
            suffix = "E" if self.month_day in (_LAST_DAY, _LAST_BUSINESS_DAY) else "S"
            name = "B" * (self.month_day < 0) + letter + suffix
        elif self.step % WEEK == 0:
            size, name = WEEK, f"W-{self.make_timestamps(np.zeros(1, int))[0]:%a}".upper()
        else:
            name, size = next(unit for unit in _UNITS.items() if self.step % unit[1] == 0)
        name = f"{self.step // size}{name}" if self.step > size else name
        if self.step == DAY and self.slots == _BUSINESS_SLOTS:
            return "B"
        return f"{name}, {len(self.slots)} periods a week" if self.slots else name

    @property
    def calendar_seasons(self) -> list[int]:
        """The periods in a day, a week and a year, where those are integers above 1."""
        if self.unit != "microsecond":
            return (
                [12 // self.step] if self.unit == "month" and self.step in (1, 2, 3, 4, 6) else []
            )
        per_week = len(self.slots) or WEEK / self.step
        open_days = len({(slot * self.step + self.anchor) // DAY for slot in self.slots}) or 7
        counts = per_week / open_days, per_week, 52 * per_week
        return [int(count) for count in counts if count > 1 and count == int(count)]

    def convert_ticks(self, times: Times, name: str) -> Array:
        """Return `times` in this grid's unit and clock."""
        if times.is_integer != (self.unit == "integer"):
            expected, actual = ("dates", "integers") if times.is_integer else ("integers", "dates")
            raise EvofitError(
                f"time_column {name!r} must hold {expected}, as at fit; got {actual}."
            )
        ticks = times.ticks
        if self.utc_offset is not None:
            if times.utc_offsets is None:
                raise EvofitError(
                    f"time_column {name!r} must have a time zone, as at fit. Add it with "
                    "Series.dt.tz_localize, or write the UTC offsets."
                )
            return np.asarray(ticks - times.utc_offsets)
        if self.time_zone and times.utc_offsets is not None:
            instants = pd.to_datetime(ticks - times.utc_offsets, unit="us", utc=True)
            ticks = instants.tz_convert(self.time_zone).tz_localize(None).as_unit("us").asi8
        return _count_months(ticks) if self.unit == "month" else ticks

    def compute_periods(self, times: Times, name: str) -> tuple[Array, Array]:
        """Return the nearest period of each time, and whether it is within a quarter step of it."""
        ticks = self.convert_ticks(times, name) - self.anchor
        periods = (ticks + self.step // 2) // self.step
        tolerance = self.step // 4 if self.unit == "microsecond" else 0
        is_on_grid = np.abs(ticks - periods * self.step) <= tolerance
        if self.slots:
            weeks, positions = np.divmod(periods, WEEK // self.step)
            is_on_grid &= np.isin(positions, self.slots)
            periods = weeks * len(self.slots) + np.searchsorted(self.slots, positions)
        return periods, is_on_grid

    def make_timestamps(self, periods: Array) -> pd.Index:
        if self.slots:
            weeks, ranks = np.divmod(periods, len(self.slots))
            periods = weeks * (WEEK // self.step) + np.array(self.slots)[ranks]
        ticks = periods * self.step + self.anchor
        if self.unit == "integer":
            return pd.Index(ticks)
        if self.unit == "month":
            ticks = _make_month_dates(ticks, self.month_day)
        clocks = pd.DatetimeIndex(ticks.astype("datetime64[us]"))
        if self.utc_offset is not None:
            zone = self.time_zone or timezone(timedelta(microseconds=self.utc_offset))
            return clocks.tz_localize("UTC").tz_convert(zone)
        return clocks.tz_localize(self.time_zone, ambiguous=True, nonexistent="shift_forward")

    def format_period(self, period: int) -> str:
        return str(self.make_timestamps(np.array([period]))[0]).removesuffix(" 00:00:00")

    def compute_calendar(self, periods: Array, *, include_year: bool) -> Array:
        """Return calendar features, shape (features, periods)."""
        if self.unit == "integer":
            return np.zeros((0, len(periods)), np.float32)
        times = self.make_timestamps(periods)
        step = self.step * 30 * DAY if self.unit == "month" else self.step
        features, phases = [], []
        if step < DAY:
            phase = (times.hour + times.minute / 60) / 24
            phases += [phase, 2 * phase]
        if step < WEEK:
            phases.append(times.day_of_week / 7)
            features.append(times.day_of_week > 4)
        if include_year and step < 360 * DAY:
            phase = times.day_of_year / 365.25
            phases += [phase, 2 * phase] if step >= WEEK else [phase]
            if DAY <= step <= WEEK:
                features.append(2 * times.day / times.days_in_month - 1)
        features += [wave(2 * np.pi * phase) for phase in phases for wave in (np.sin, np.cos)]
        return np.array(features, np.float32).reshape(len(features), len(periods))


def infer_frequency(
    times: Times, gaps: tuple[Array, Array], requested: str | int | None, name: str
) -> Frequency:
    """Return the grid of `times`. `gaps` holds the indices of consecutive times within series."""
    if requested is not None:
        frequency = _parse_frequency(requested, is_integer=times.is_integer)
    else:
        frequency = _infer_step(times, times.ticks[gaps[0]], times.ticks[gaps[1]], name)
    frequency = replace(frequency, time_zone=times.time_zone)
    step, ticks = frequency.step, frequency.convert_ticks(times, name)
    frequency = replace(frequency, anchor=_find_mode(ticks % step))
    if frequency.unit == "month":
        return replace(frequency, month_day=_infer_month_day(times.ticks))
    if frequency.unit == "integer":
        return frequency
    if requested is None and step <= DAY and WEEK % step == 0:
        frequency = replace(frequency, slots=_infer_slots(frequency, times, name))
    if times.utc_offsets is not None and step < DAY and not frequency.slots:
        phases = (ticks - times.utc_offsets) % step
        if step <= HOUR or len(np.unique(phases)) <= len(np.unique(ticks % step)):
            offset = int(times.utc_offsets[ticks.argmax()])
            return replace(frequency, anchor=_find_mode(phases), utc_offset=offset)
    return frequency


def _parse_frequency(requested: str | int, *, is_integer: bool) -> Frequency:
    if is_integer:
        step = int(requested) if str(requested).isdecimal() else requested
        check_count("frequency, for a time_column of integers,", step)
        return Frequency("integer", int(step))
    try:
        offset = pd.tseries.frequencies.to_offset(requested)
    except TypeError, ValueError:
        offset = None
    kind = re.sub(r"^B(usiness)?(?!Day)|(Begin|End)$", "", type(offset).__name__)
    if offset is not None and offset.n > 0:
        if kind in _MONTH_COUNTS:
            return Frequency("month", offset.n * _MONTH_COUNTS[kind])
        if kind in ("Day", "Week"):
            return Frequency("microsecond", offset.n * (DAY if kind == "Day" else WEEK))
        if type(offset) is pd.offsets.BusinessDay and offset.n == 1:
            return Frequency("microsecond", DAY, slots=_BUSINESS_SLOTS)
        if isinstance(offset, pd.offsets.Tick) and offset.nanos >= 1000:
            return Frequency("microsecond", offset.nanos // 1000)
    raise EvofitError(
        "frequency must be a pandas frequency such as '15min', 'h', 'D', 'B', 'W', 'MS', 'ME', "
        f"'QS' or 'YS'; got {requested!r}."
    )


def _infer_step(times: Times, earlier: Array, later: Array, name: str) -> Frequency:
    is_gap = later > earlier
    earlier, later = earlier[is_gap], later[is_gap]
    if not len(earlier):
        raise EvofitError(
            f"No series has two different times in time_column {name!r}. Check that "
            "series_columns names only the columns that identify a series."
        )
    step = _find_common_divisor(later - earlier)
    if times.is_integer:
        return Frequency("integer", step)
    if np.quantile(later - earlier, 0.1) > 25 * DAY:
        dates = pd.DatetimeIndex(times.ticks.astype("datetime64[us]"))
        is_fixed = step >= 28 * DAY and not ((later - earlier) % step).any()
        if not is_fixed or dates.day.nunique() == 1 or dates.is_month_end.all():
            months = _count_months(later) - _count_months(earlier)
            return Frequency("month", max(_find_common_divisor(months), 1))
    return Frequency("microsecond", step)


def _find_common_divisor(gaps: Array) -> int:
    """Return the greatest common divisor of the frequent gaps. Rare ones may be irregularities."""
    values, counts = np.unique(gaps, return_counts=True)
    return int(np.gcd.reduce(values[counts >= min(counts.max() / 2, len(gaps) / 8)]))


def _find_mode(values: Array) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])


def _infer_slots(frequency: Frequency, times: Times, name: str) -> list[int]:
    """Return the positions in the week that occur, if they recur and the others never do."""
    periods, per_week = np.unique(frequency.compute_periods(times, name)[0]), WEEK // frequency.step
    slots = np.unique(periods % per_week)
    week_count = (periods[-1] - periods[0] + 1) / per_week
    is_recurring = week_count > 1.5 and len(periods) >= 0.8 * week_count * len(slots)
    return slots.tolist() if is_recurring and len(slots) < per_week else []


def _count_months(ticks: Array) -> Array:
    return ticks.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)


def _make_month_dates(months: Array, month_day: int) -> Array:
    firsts = months.astype("datetime64[M]").astype("datetime64[D]")
    lasts = (months + 1).astype("datetime64[M]").astype("datetime64[D]") - np.timedelta64(1, "D")
    if month_day == _FIRST_BUSINESS_DAY:
        return np.asarray(np.busday_offset(firsts, 0, roll="forward"))
    if month_day == _LAST_BUSINESS_DAY:
        return np.asarray(np.busday_offset(lasts, 0, roll="backward"))
    return np.asarray(np.minimum(firsts + np.timedelta64(month_day - 1, "D"), lasts))


def _infer_month_day(ticks: Array) -> int:
    dates, months = ticks.astype("datetime64[us]").astype("datetime64[D]"), _count_months(ticks)
    rules = [_LAST_DAY, *range(1, _LAST_DAY), _FIRST_BUSINESS_DAY, _LAST_BUSINESS_DAY]
    return max(rules, key=lambda rule: int((_make_month_dates(months, rule) == dates).sum()))
