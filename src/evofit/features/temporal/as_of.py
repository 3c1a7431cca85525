"""As-of aggregation: for each (key, cutoff), a statistic of the key's strictly earlier events.

Events and rows are each sorted once by (key, time). A row's events are then an index range, and
the ranges of consecutive rows never move backwards. Sums and moments are differences of prefix
sums, decays are a recurrence, and extrema and distinct counts use a sliding window. So an aggregate
costs O(rows + events), however many events one key has.
"""

from enum import StrEnum
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from evofit.features.temporal.prefix_sums import PrefixSums
from evofit.utils.arrays import Array
from evofit.utils.jit import compile_kernel

_MAX_INSERTION_SORT = 128  # events of one key; NumPy sorts longer segments
_VARIANCE_TOLERANCE = 1e-14  # relative to the prefix sum of squares; below it is rounding error


class Function(StrEnum):
    """`RECENCY` and `AGE` are the times since the last and the first event. `STD` has ddof=0, and
    `TREND` is the least-squares slope per unit of time. Missing values are skipped."""

    COUNT = "count"
    RECENCY = "recency"
    AGE = "age"
    SUM = "sum"
    MEAN = "mean"
    MAX = "max"
    MIN = "min"
    LAST = "last"
    STD = "std"
    TREND = "trend"
    DISTINCT = "distinct"


class WindowKind(StrEnum):
    """The decays apply to `COUNT`, `SUM` and `MEAN` only."""

    ALL = "all"
    DURATION = "duration"  # cutoff - size <= time < cutoff
    LAST_EVENTS = "last_events"
    TIME_DECAY = "time_decay"  # an event's weight halves with each `size` units of age
    EVENT_DECAY = "event_decay"  # it halves with each `size` later events


class Window(NamedTuple):
    kind: WindowKind = WindowKind.ALL
    size: float = 0

    @property
    def is_decay(self) -> bool:
        return self.kind in (WindowKind.TIME_DECAY, WindowKind.EVENT_DECAY)


class Timeline(NamedTuple):
    """Times sorted by (key, time). Those of key k are `times[offsets[k]:offsets[k + 1]]`."""

    offsets: Array
    times: Array

    @classmethod
    def from_unsorted(cls, keys: Array, times: Array, key_count: int) -> tuple[Self, Array]:
        """Return the timeline and its source indices. Ties keep their order; key -1 is dropped."""
        offsets = np.append(0, np.bincount(keys + 1, minlength=key_count + 1)[1:].cumsum())
        indices, sorted_times = np.empty(offsets[-1], np.intp), np.empty(offsets[-1], times.dtype)
        keys, times = np.ascontiguousarray(keys, np.intp), np.ascontiguousarray(times)
        _sort_events(keys, times, offsets, offsets[:-1].copy(), indices, sorted_times)
        for key in np.flatnonzero(np.diff(offsets) > _MAX_INSERTION_SORT):
            segment = slice(offsets[key], offsets[key + 1])
            order = sorted_times[segment].argsort(kind="stable")
            indices[segment], sorted_times[segment] = (
                indices[segment][order],
                sorted_times[segment][order],
            )
        return cls(offsets, sorted_times), indices


class EventColumn:
    """One value per event, in timeline order, with the prefix sums that it has needed so far.

    Values are finite or NaN. For `Function.DISTINCT` they are codes from 0.
    """

    def __init__(self, values: Array, timeline: Timeline) -> None:
        self.values, self._timeline = values, timeline

    @cached_property
    def sums(self) -> PrefixSums:
        return PrefixSums(self.values, self._timeline.offsets)

    def compute_last(self, starts: Array, ends: Array) -> Array:
        # Of a range that has a value, the last one is the end of the prefix's values.
        ranks = self.sums.compute_count(np.zeros_like(ends), ends)
        last = np.append(np.nan, self.values[~np.isnan(self.values)]).take(ranks)
        return np.where(self.sums.compute_count(starts, ends) > 0, last, np.nan)

    def compute_std(self, first: Array, starts: Array, ends: Array) -> Array:
        """`first` has the first index of each range's key."""
        return np.sqrt(self._compute_variance(self._shift(self.values), first, starts, ends)[1])

    def compute_slope(self, first: Array, starts: Array, ends: Array) -> Array:
        """Return the change per tick, which is NaN without two distinct times."""
        offsets, times = self._timeline
        x = self._shift(times) + 0 * self.values
        y = self._shift(self.values)
        x_mean, variance = self._compute_variance(x, first, starts, ends)
        y_mean = PrefixSums(y, offsets).compute_mean(starts, ends)
        covariance = PrefixSums(x * y, offsets).compute_mean(starts, ends) - x_mean * y_mean
        return np.asarray(covariance / np.where(variance > 0, variance, np.nan))

    def _shift(self, values: Array) -> Array:
        """Subtract each key's first value, so that a large offset does not swamp the moments."""
        offsets, present = self._timeline.offsets, np.flatnonzero(~np.isnan(self.values))
        first = np.append(values[present], 0).take(present.searchsorted(offsets[:-1]))
        return np.asarray(values - first.repeat(np.diff(offsets)), float)

    def _compute_variance(
        self, values: Array, first: Array, starts: Array, ends: Array
    ) -> tuple[Array, Array]:
        """Return the mean and the variance of each range."""
        mean = PrefixSums(values, self._timeline.offsets).compute_mean(starts, ends)
        squares = PrefixSums(values * values, self._timeline.offsets)
        variance = squares.compute_mean(starts, ends) - mean * mean
        variance[variance < _VARIANCE_TOLERANCE * squares.compute_sum(first, ends)] = 0
        return mean, variance


class AsOfJoin:
    """Rows, each with a key and a cutoff, joined to the events strictly before that cutoff.

    Times are int64 or float64 ticks, and `ticks_per_unit` converts window sizes and results.

    Example:
        >>> events, order = Timeline.from_unsorted(np.array([0, 0, 1]), np.array([5, 2, 3]), 2)
        >>> join = AsOfJoin.from_rows(events, np.array([0, 0, -1]), cutoffs=np.array([5, 6, 9]))
        >>> amounts = EventColumn(np.array([10.0, 20.0, 40.0])[order], events)
        >>> join.aggregate(Function.SUM, Window(), amounts).tolist()
        [20.0, 30.0, 0.0]
    """

    def __init__(
        self, events: Timeline, keys: Array, cutoffs: Array, ranks: Array, ticks_per_unit: float
    ) -> None:
        """`keys` and `cutoffs` are sorted, and `ranks` has each row's index among them."""
        self.events, self.ticks_per_unit = events, ticks_per_unit
        self._keys, self._cutoffs, self._ranks = keys, cutoffs, ranks
        self._starts: dict[Window, Array] = {}
        self._first = events.offsets.take(keys)
        self._ends = self._search(events.offsets.take(keys + 1, mode="clip"), cutoffs)

    @classmethod
    def from_rows(
        cls, events: Timeline, keys: Array, cutoffs: Array, ticks_per_unit: float = 1
    ) -> Self:
        """A row whose key is -1 has no events."""
        key_count = len(events.offsets) - 1
        keys = np.where(keys < 0, key_count, keys)
        rows, order = Timeline.from_unsorted(keys, cutoffs, key_count + 1)
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        return cls(events, keys[order], rows.times, ranks, ticks_per_unit)

    def select_events(self, indices: Array) -> Self:
        """Return the join of the same rows to the events at the ascending `indices`."""
        events = Timeline(indices.searchsorted(self.events.offsets), self.events.times[indices])
        return type(self)(events, self._keys, self._cutoffs, self._ranks, self.ticks_per_unit)

    def find_visible_events(self) -> Array:
        """Return the indices of the events that are before the cutoff of at least one row."""
        size = len(self.events.times) + 1
        changes = np.bincount(self._first, minlength=size)
        changes -= np.bincount(self._ends, minlength=size)
        return np.flatnonzero(changes.cumsum(out=changes))

    def aggregate(
        self, function: Function, window: Window, column: EventColumn | None = None
    ) -> Array:
        """Return a float64 per row. With no events, counts and sums are 0 and the rest NaN."""
        if window.is_decay:
            result = self._aggregate_decayed(function, window, column)
        elif column is None:
            result = self._aggregate_times(function, self._find_starts(window))
        else:
            result = self._aggregate_values(function, self._find_starts(window), column)
        return np.asarray(result.take(self._ranks))

    @cached_property
    def intervals(self) -> Array:
        """Each event's units of time since the previous event of its key; NaN for the first."""
        offsets, times = self.events
        intervals = np.empty(len(times) + 1)
        intervals[1:-1] = np.diff(times) / self.ticks_per_unit
        intervals[offsets] = np.nan
        return intervals[:-1]

    def _search(self, ends: Array, thresholds: Array) -> Array:
        indices = np.empty(len(ends), np.intp)
        _search_ranges(self.events.times, self._first, ends, thresholds, indices)
        return indices

    def _find_starts(self, window: Window) -> Array:
        if window.kind == WindowKind.DURATION and window not in self._starts:
            duration = self._cutoffs.dtype.type(window.size * self.ticks_per_unit)
            self._starts[window] = self._search(self._ends, self._cutoffs - duration)
        if window.kind == WindowKind.LAST_EVENTS:
            return np.asarray(np.maximum(self._first, self._ends - int(window.size)))
        return self._starts.get(window, self._first)

    def _compute_ages(self, indices: Array, starts: Array) -> Array:
        """Return the units from the event at each index to the cutoff; NaN for an empty range."""
        if not len(self.events.times):
            return np.full(len(indices), np.nan)
        ticks = self._cutoffs - self.events.times.take(indices, mode="clip")
        return np.where(starts < self._ends, ticks / self.ticks_per_unit, np.nan)

    def _aggregate_times(self, function: Function, starts: Array) -> Array:
        if function == Function.COUNT:
            return np.asarray(self._ends - starts, float)
        return self._compute_ages(starts if function == Function.AGE else self._ends - 1, starts)

    def _aggregate_values(self, function: Function, starts: Array, column: EventColumn) -> Array:
        ends, result = self._ends, np.empty(len(starts))
        match function:
            case Function.SUM:
                return column.sums.compute_sum(starts, ends)
            case Function.MEAN:
                return column.sums.compute_mean(starts, ends)
            case Function.LAST:
                return column.compute_last(starts, ends)
            case Function.STD:
                return column.compute_std(self._first, starts, ends)
            case Function.TREND:
                return column.compute_slope(self._first, starts, ends) * self.ticks_per_unit
            case Function.DISTINCT:
                counts = np.zeros(int(np.fmax.reduce(column.values, initial=0)) + 1, np.int32)
                _slide_distinct(column.values, starts, ends, counts, result)
            case _:
                sign = 1.0 if function == Function.MAX else -1.0
                queue = np.empty(np.diff(self.events.offsets).max(initial=0), np.intp)
                _slide_maximum(column.values, sign, self._first, starts, ends, queue, result)
        return result

    def _aggregate_decayed(
        self, function: Function, window: Window, column: EventColumn | None
    ) -> Array:
        times, first, ends = self.events.times, self._first, self._ends
        by_time = window.kind == WindowKind.TIME_DECAY
        if by_time:
            factors = self.intervals / -window.size
            np.exp2(factors.clip(-300, 0, out=factors), out=factors)
        else:
            factors = np.full(len(times), 0.5 ** (1 / window.size))
        values = np.ones(len(times)) if column is None else column.values
        result = np.empty(len(ends))
        _decay(values, factors, first, ends, function == Function.MEAN, result)
        if by_time and function != Function.MEAN:
            result *= np.exp2(np.nan_to_num(self._compute_ages(ends - 1, first)) / -window.size)
        return result


@compile_kernel()
def _sort_events(
    keys: Array, times: Array, offsets: Array, cursors: Array, indices: Array, sorted_times: Array
) -> None:
    """Counting sort by key, then insertion sort of short segments. `cursors` start at `offsets`."""
    for i in range(len(keys)):
        key = keys[i]
        if key >= 0:
            indices[cursors[key]], sorted_times[cursors[key]] = i, times[i]
            cursors[key] += 1
    for key in range(len(cursors)):
        start, end = offsets[key], offsets[key + 1]
        if end - start > _MAX_INSERTION_SORT:
            continue
        for i in range(start + 1, end):
            index, time, j = indices[i], sorted_times[i], i
            while j > start and sorted_times[j - 1] > time:
                indices[j], sorted_times[j] = indices[j - 1], sorted_times[j - 1]
                j -= 1
            indices[j], sorted_times[j] = index, time


@compile_kernel()
def _search_ranges(
    times: Array, starts: Array, ends: Array, thresholds: Array, indices: Array
) -> None:
    """Fill `indices` with the first index in each range whose time is >= its threshold."""
    for i in range(len(starts)):
        low, high = starts[i], ends[i]
        while low < high:
            middle = (low + high) >> 1
            if times[middle] < thresholds[i]:
                low = middle + 1
            else:
                high = middle
        indices[i] = low


@compile_kernel()
def _slide_maximum(
    values: Array,
    sign: float,
    first: Array,
    starts: Array,
    ends: Array,
    queue: Array,
    result: Array,
) -> None:
    """Sliding-window maximum of `sign * values` with a monotonic queue, which each key resets."""
    head = tail = position = 0
    for i in range(len(starts)):
        if position <= first[i]:
            head = tail = 0
        for j in range(max(position, starts[i]), ends[i]):
            if values[j] == values[j]:
                while tail > head and sign * values[queue[tail - 1]] <= sign * values[j]:
                    tail -= 1
                queue[tail] = j
                tail += 1
        position = ends[i]
        while head < tail and queue[head] < starts[i]:
            head += 1
        result[i] = values[queue[head]] if head < tail else np.nan


@compile_kernel()
def _slide_distinct(codes: Array, starts: Array, ends: Array, counts: Array, result: Array) -> None:
    """Sliding-window distinct count. `counts` has a zero for each code."""
    left = right = distinct = 0
    for i in range(len(starts)):
        for j in range(left, min(starts[i], right)):
            if codes[j] == codes[j]:
                counts[int(codes[j])] -= 1
                distinct -= counts[int(codes[j])] == 0
        for j in range(max(right, starts[i]), ends[i]):
            if codes[j] == codes[j]:
                distinct += counts[int(codes[j])] == 0
                counts[int(codes[j])] += 1
        left, right = starts[i], ends[i]
        result[i] = distinct


@compile_kernel()
def _decay(
    values: Array, factors: Array, first: Array, ends: Array, is_mean: bool, result: Array
) -> None:
    """Exponentially weighted sum or mean, as of each range's last event."""
    # `pending` is applied only when a value follows, so missing values cannot underflow a mean.
    total, weight, pending, position = 0.0, 0.0, 1.0, 0
    for i in range(len(ends)):
        if position <= first[i]:
            total, weight, pending, position = 0.0, 0.0, 1.0, first[i]
        for j in range(position, ends[i]):
            pending *= factors[j] if j > first[i] else 1.0
            if values[j] == values[j]:
                total, weight, pending = total * pending + values[j], weight * pending + 1, 1.0
        position = ends[i]
        result[i] = total / weight if is_mean else total * pending
