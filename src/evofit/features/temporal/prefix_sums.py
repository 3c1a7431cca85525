"""Counts, sums and means of index ranges, in constant time each."""

import numpy as np

from evofit.utils.arrays import Array
from evofit.utils.jit import compile_kernel


class PrefixSums:
    """Prefix sums of `values`, shape (n,), that skip NaN. They take 12 bytes per value.

    Segment k is `offsets[k]:offsets[k + 1]`. The sums restart in each segment, so that one
    segment's magnitude costs no precision in another. Every range `start:end` must lie within one
    segment, or be empty. `starts` and `ends` are integer arrays of any equal shape.

    Example:
        >>> sums = PrefixSums(np.array([1.0, np.nan, 3.0, 10.0]), offsets=np.array([0, 3, 4]))
        >>> sums.compute_mean(np.array([0, 1, 3]), np.array([3, 2, 4])).tolist()
        [2.0, nan, 10.0]
    """

    def __init__(self, values: Array, offsets: Array) -> None:
        self.values = values
        self._sums = np.empty(len(values))
        self._counts = np.zeros(len(values) + 1, np.int32)
        _accumulate(values, offsets, self._sums, self._counts)

    def compute_count(self, starts: Array, ends: Array) -> Array:
        """Return the number of values in each range that are not NaN."""
        return np.asarray(np.maximum(self._counts.take(ends) - self._counts.take(starts), 0))

    def compute_sum(self, starts: Array, ends: Array) -> Array:
        """Return each range's sum, which is 0 if it has no value."""
        return self._reduce(starts, ends, divide=False)

    def compute_mean(self, starts: Array, ends: Array) -> Array:
        """Return each range's mean, which is NaN if it has no value."""
        return self._reduce(starts, ends, divide=True)

    def _reduce(self, starts: Array, ends: Array, *, divide: bool) -> Array:
        result = np.empty(starts.size)
        ranges = starts.ravel(), ends.ravel()
        _reduce_ranges(self.values, self._sums, self._counts, *ranges, divide, result)
        return result.reshape(starts.shape)


@compile_kernel()
def _accumulate(values: Array, offsets: Array, sums: Array, counts: Array) -> None:
    """Fill `sums[i]` and `counts[i]` from the values before index i."""
    count = 0
    for segment in range(len(offsets) - 1):
        total = 0.0
        for i in range(offsets[segment], offsets[segment + 1]):
            sums[i] = total
            if values[i] == values[i]:
                total += values[i]
                count += 1
            counts[i + 1] = count


@compile_kernel()
def _reduce_ranges(
    values: Array,
    sums: Array,
    counts: Array,
    starts: Array,
    ends: Array,
    divide: bool,
    result: Array,
) -> None:
    for i in range(len(starts)):
        start, last = starts[i], ends[i] - 1
        count = counts[last + 1] - counts[start] if last >= start else 0
        if count:
            total = sums[last] - sums[start]
            if values[last] == values[last]:
                total += values[last]
            result[i] = total / count if divide else total
        else:
            result[i] = np.nan if divide else 0.0
