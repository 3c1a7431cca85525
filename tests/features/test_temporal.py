"""Precision and scale of the as-of aggregation. tests/relational compares it with pandas."""

import numpy as np
import pytest

from evofit.features.temporal.as_of import (
    AsOfJoin,
    EventColumn,
    Function,
    Timeline,
    Window,
    WindowKind,
)
from evofit.features.temporal.prefix_sums import PrefixSums


def test_prefix_sums_keep_precision_after_a_large_segment():
    sums = PrefixSums(np.array([1e18, 1e18, 0.1, np.nan, 0.3]), np.array([0, 2, 2, 5]))
    starts, ends = np.array([[2, 3], [4, 5]]), np.array([[5, 4], [5, 5]])
    expected = [[0.2, np.nan], [0.3, np.nan]]
    np.testing.assert_allclose(sums.compute_mean(starts, ends), expected, rtol=1e-15)
    assert sums.compute_count(starts, ends).tolist() == [[2, 0], [1, 0]]


def test_timeline_is_a_stable_sort_for_keys_of_any_size():
    rng = np.random.default_rng(0)
    keys, times = rng.geometric(0.3, 2000) - 2, rng.integers(50, size=2000)
    timeline, order = Timeline.from_unsorted(keys, times, keys.max() + 1)
    assert np.array_equal(order, np.lexsort([times, keys])[(keys < 0).sum() :])
    assert np.array_equal(timeline.times, times[order])


def make_join(keys, times, values, row_keys, cutoffs):
    events, order = Timeline.from_unsorted(keys, times, max(keys.max(), row_keys.max()) + 1)
    return AsOfJoin.from_rows(events, row_keys, cutoffs), EventColumn(values[order], events)


def test_moments_survive_large_offsets():
    times, values = 2**60 + np.arange(5), 1e12 + np.array([9.0, 0.1, 0.1, 0.1, 2.1])
    join, column = make_join(np.zeros(5, int), times, values, np.zeros(2, int), times[-1] + [0, 1])
    window = Window(WindowKind.LAST_EVENTS, 3)
    assert join.aggregate(Function.STD, window, column).tolist() == [0, pytest.approx(0.9428, 1e-3)]
    assert join.aggregate(Function.TREND, window, column) == pytest.approx([0, 1], abs=1e-3)


def test_one_key_with_many_events_and_many_rows():
    count = 200_000  # a quadratic algorithm would need 2e10 steps
    keys, times = np.zeros(count, int), np.arange(count)
    join, column = make_join(keys, times, -times.astype(float), keys, times + 1)
    window = Window(WindowKind.DURATION, count // 2)
    oldest = np.maximum(times + 1 - count // 2, 0)
    assert np.array_equal(join.aggregate(Function.MAX, window, column), -oldest)
    codes = EventColumn(times.astype(float), join.events)
    assert np.array_equal(join.aggregate(Function.DISTINCT, window, codes), times + 1 - oldest)
