"""CatBoost's symmetric trees as plain arrays: read them from `.cbm` bytes, and predict with them.

All nodes on one level of such a tree test `row[feature] > threshold`, which is false for NaN. The
results, with the first level as the lowest bit, are the bits of the leaf index.

| State | Shape |
|---|---|
| `depths` | (trees,) |
| `features`, `thresholds` | (sum of depths,) |
| `leaves` | (sum of 2 ** depths, outputs) |
| `bias` | (outputs,) |
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np
from numpy import uint32, uint64

from evofit.onnx_export import Tensor, make_constant
from evofit.utils.arrays import Array
from evofit.utils.jit import compile_kernel
from evofit.utils.serialization import check_arrays, check_integrity

_MAX_DEPTH = 16  # CatBoost's own limit
_BLOCK_ROWS = 256  # a block's columns stay in the cache while every tree visits them
_GROUP_SIZE = 4  # trees whose leaves are added in one pass over the sums
_FEW_ROWS = 8  # below this, vector loops are mostly overhead
_VERSION = b"FlabuffersModel_v1"  # sic
_NAN_AS_TRUE = 2


class _Core(IntEnum):
    """Field numbers of TModelCore, in catboost/libs/model/flatbuffers/model.fbs."""

    VERSION = 0
    TREES = 1


class _Trees(IntEnum):
    """Field numbers of TModelTrees, in the same file."""

    OUTPUTS = 0
    SPLITS = 1
    DEPTHS = 2
    STARTS = 3
    FLOAT_FEATURES = 5
    LEAVES = 8
    SCALE = 14
    BIAS = 15
    MULTI_BIAS = 16


# Categorical, one-hot, counter, text, estimated and embedding features; asymmetric nodes.
_UNSUPPORTED_FIELDS = (4, 6, 7, 12, 13, 18, 10)


class _Feature(IntEnum):
    """Field numbers of TFloatFeature, in features.fbs."""

    COLUMN = 2
    BORDERS = 3
    NAN_TREATMENT = 5


def _read_array(data: bytes, offset: int, dtype: str, count: int = 1) -> Array:
    end = offset + count * np.dtype(dtype).itemsize
    check_integrity(0 <= offset <= end <= len(data), "an offset points outside the data")
    return np.frombuffer(data, dtype, count, offset)


def _read_scalar(data: bytes, offset: int, dtype: str) -> Any:
    return _read_array(data, offset, dtype).item()


def _follow_offset(data: bytes, offset: int) -> int:
    return offset + int(_read_scalar(data, offset, "<u4"))


class _Table:
    """A FlatBuffers table. It starts with the offset back to its vtable."""

    def __init__(self, data: bytes, start: int) -> None:
        self._data, self._start = data, start
        vtable = start - _read_scalar(data, start, "<i4")
        # The vtable starts with two sizes in bytes: its own, and the table's.
        field_count = _read_scalar(data, vtable, "<u2") // 2 - 2
        self._offsets = _read_array(data, vtable + 4, "<u2", field_count)

    def _find_field(self, field: int) -> int | None:
        present = field < len(self._offsets) and self._offsets[field]
        return self._start + int(self._offsets[field]) if present else None

    def read_scalar(self, field: int, dtype: str, default: float) -> Any:
        offset = self._find_field(field)
        return default if offset is None else _read_scalar(self._data, offset, dtype)

    def read_vector(self, field: int, dtype: str) -> Array:
        return self._locate_vector(field, dtype)[1]

    def _locate_vector(self, field: int, dtype: str) -> tuple[int, Array]:
        if (offset := self._find_field(field)) is None:
            return 0, np.empty(0, dtype)
        length_at = _follow_offset(self._data, offset)
        length = _read_scalar(self._data, length_at, "<u4")
        return length_at + 4, _read_array(self._data, length_at + 4, dtype, length)

    def read_table(self, field: int) -> _Table:
        offset = self._find_field(field)
        check_integrity(offset, f"table field {field} is missing")
        return _Table(self._data, _follow_offset(self._data, offset or 0))

    def read_tables(self, field: int) -> list[_Table]:
        first, offsets = self._locate_vector(field, "<u4")
        return [_Table(self._data, first + 4 * i + x) for i, x in enumerate(offsets.tolist())]


def read_cbm(blob: bytes) -> dict[str, Any]:
    """Parse a model on float features. CatBoost's own loader can crash on corrupt bytes."""
    check_integrity(blob[:4] == b"CBM1", "its trees are not in CatBoost's format")
    data = _read_array(blob, 8, "u1", _read_scalar(blob, 4, "<u4")).tobytes()
    core = _Table(data, _follow_offset(data, 0))
    version = core.read_vector(_Core.VERSION, "u1").tobytes()
    check_integrity(version == _VERSION, "its trees' version is unknown")
    trees = core.read_table(_Core.TREES)
    is_supported = not any(len(trees.read_vector(field, "u1")) for field in _UNSUPPORTED_FIELDS)
    check_integrity(is_supported, "its trees are not symmetric ones on numbers")

    depths = trees.read_vector(_Trees.DEPTHS, "<i4").astype(np.int32)
    starts = trees.read_vector(_Trees.STARTS, "<i4")
    check_integrity(np.array_equal(starts, np.cumsum(depths) - depths), "the trees overlap")
    features, thresholds = _read_splits(trees, len(data))
    leaves, bias = _read_leaves(trees)
    state = {"depths": depths, "features": features, "thresholds": thresholds}
    state |= {"leaves": leaves, "bias": bias}
    _check_state(state)
    return state


def _read_splits(trees: _Table, size: int) -> tuple[Array, Array]:
    """A stored split is an index into the concatenated borders of all features."""
    features = trees.read_tables(_Trees.FLOAT_FEATURES)
    treatments = {feature.read_scalar(_Feature.NAN_TREATMENT, "u1", 0) for feature in features}
    check_integrity(max(treatments, default=0) < _NAN_AS_TRUE, "its NaN mode is not supported")
    columns = np.array([feature.read_scalar(_Feature.COLUMN, "<i4", -1) for feature in features])
    borders = [feature.read_vector(_Feature.BORDERS, "<f4") for feature in features]
    check_integrity(sum(part.nbytes for part in borders) <= size, "its trees' borders overlap")
    column_of_border = np.repeat(columns, [len(part) for part in borders]).astype(np.int32)
    all_borders = np.concatenate([np.empty(0, np.float32), *borders])
    splits = trees.read_vector(_Trees.SPLITS, "<u4")
    check_integrity((splits < len(all_borders)).all(), "a split has no border")
    return column_of_border[splits], all_borders[splits]


def _read_leaves(trees: _Table) -> tuple[Array, Array]:
    outputs = trees.read_scalar(_Trees.OUTPUTS, "<i4", 0)
    values = trees.read_vector(_Trees.LEAVES, "<f8")
    check_integrity(0 < outputs <= len(values) and len(values) % outputs == 0, "leaves are missing")
    bias = trees.read_vector(_Trees.MULTI_BIAS, "<f8").astype(np.float64)
    if not len(bias):
        bias = np.full(outputs, trees.read_scalar(_Trees.BIAS, "<f8", 0.0))
    with np.errstate(all="ignore"):  # an overflow is rejected later as not finite
        return values.reshape(-1, outputs) * trees.read_scalar(_Trees.SCALE, "<f8", 1.0), bias


def _check_state(state: dict[str, Any]) -> None:
    """The kernels check no bounds, so every size and index is checked here."""
    check_arrays(
        state,
        depths="int32 trees",
        features="int32 splits",
        thresholds="float32 splits",
        leaves="float64 leaves outputs",
        bias="float64 outputs",
    )
    depths, features, leaves, bias = (state[k] for k in ("depths", "features", "leaves", "bias"))
    check_integrity(((depths >= 0) & (depths <= _MAX_DEPTH)).all(), "a depth is out of range")
    splits = depths.sum(dtype=np.int64)
    check_integrity(len(features) == splits, "splits and depths disagree")
    check_integrity((features >= 0).all(), "a feature is out of range")
    check_integrity(not np.isnan(state["thresholds"]).any(), "a threshold is not a number")
    expected = ((1 << depths).sum(dtype=np.int64), len(bias))
    check_integrity(len(bias) and leaves.shape == expected, "leaves and depths disagree")
    check_integrity(np.isfinite(leaves).all() and np.isfinite(bias).all(), "a value is not finite")


def make_oblivious_predictor(state: dict[str, Any]) -> Callable[[Array], Array]:
    """Return a function from float32 (rows, features) to the raw sums, (rows, outputs)."""
    _check_state(state)
    used, positions = np.unique(state["features"], return_inverse=True)
    min_feature_count = int(used.max(initial=-1)) + 1
    bias = state["bias"]
    padding = -len(state["depths"]) % _GROUP_SIZE  # trees of one leaf, which holds zeros
    # Unsigned indices spare Numba the test for negative ones. Copies are contiguous and writable,
    # so that one compiled signature serves every state.
    trees = (
        used.astype(uint32),
        np.pad(state["depths"], (0, padding)).astype(uint32).reshape(-1, _GROUP_SIZE),
        positions.astype(uint32),
        state["thresholds"].copy(),
        np.pad(state["leaves"].ravel(), (0, padding * len(bias))),
    )

    def predict(X: Array) -> Array:
        X = np.ascontiguousarray(X, np.float32)
        check_integrity(X.shape[1] >= min_feature_count, "a feature index is out of range")
        sums = np.empty((len(X), len(bias)))
        sums[:] = bias
        _add_trees(X, *trees, sums)
        return sums

    return predict


def export_oblivious_trees(state: dict[str, Any], X: Tensor) -> Tensor:
    """Evaluate all splits at once, which needs a far smaller file than expanded trees."""
    depths = state["depths"].astype(np.int64)
    levels = np.arange(max(depths.max(initial=0), 1))
    is_used = levels < depths[:, None]
    features = np.zeros(is_used.shape, np.int32)
    thresholds = np.full(is_used.shape, np.inf, np.float32)
    features[is_used], thresholds[is_used] = state["features"], state["thresholds"]
    bits = (X.take(features.T, axis=1) > thresholds.T).astype(np.float32)
    first_leaves = np.cumsum(1 << depths) - (1 << depths)
    leaf_ids = (np.float32(2**levels) @ bits).astype(np.int32) + first_leaves.astype(np.int32)
    leaves = make_constant(state["leaves"], np.float32).take(leaf_ids, axis=0)
    return leaves.sum(axis=1) + np.float32(state["bias"])


@compile_kernel()
def _add_trees(
    X: Array,
    used: Array,
    depths: Array,
    features: Array,
    thresholds: Array,
    leaves: Array,
    sums: Array,
) -> None:
    """Transpose each block of rows, so that a tree level is one vector comparison."""
    outputs = uint64(sums.shape[1])
    # Columns a power of two apart would evict each other from the cache.
    columns = np.empty((len(used), min(len(X), _BLOCK_ROWS + 16)), np.float32)
    leaf_ids = np.empty((_GROUP_SIZE, _BLOCK_ROWS), uint32)
    for start in range(0, len(X), _BLOCK_ROWS):
        block = X[start : start + _BLOCK_ROWS]
        totals = sums[start : start + _BLOCK_ROWS].reshape(-1)
        rows = uint64(len(block))
        for row in range(rows):
            for position in range(len(used)):
                columns[position, row] = block[row, used[position]]
        first_split, first_leaf = uint64(0), uint32(0)
        for group in range(len(depths)):
            for tree in range(_GROUP_SIZE):
                depth = depths[group, tree]
                for row in range(rows):
                    leaf_ids[tree, row] = first_leaf
                _find_leaves(
                    columns, rows, features, thresholds, first_split, depth, leaf_ids[tree]
                )
                first_split += depth
                first_leaf = uint32(first_leaf + (1 << depth))
            _add_leaves(leaves, outputs, leaf_ids, rows, totals)


@compile_kernel(inline=True)
def _find_leaves(
    columns: Array,
    rows: uint64,
    features: Array,
    thresholds: Array,
    first: uint64,
    depth: int,
    leaf_ids: Array,
) -> None:
    """Add each row's leaf index to `leaf_indices`. The tree's splits start at `first`."""
    features, thresholds = features[first : first + depth], thresholds[first : first + depth]
    if rows < _FEW_ROWS:
        for row in range(rows):
            for level in range(depth):
                leaf_ids[row] += (columns[features[level], row] > thresholds[level]) << level
        return
    # Three levels a pass. Past the last level it is repeated, which sets the same bit again.
    for a in range(0, depth, 3):
        b, c = min(a + 1, depth - 1), min(a + 2, depth - 1)
        feature_a, threshold_a, bit_a = features[a], thresholds[a], uint32(1 << a)
        feature_b, threshold_b, bit_b = features[b], thresholds[b], uint32(1 << b)
        feature_c, threshold_c, bit_c = features[c], thresholds[c], uint32(1 << c)
        for row in range(rows):
            bits = bit_a if columns[feature_a, row] > threshold_a else uint32(0)
            bits |= bit_b if columns[feature_b, row] > threshold_b else uint32(0)
            bits |= bit_c if columns[feature_c, row] > threshold_c else uint32(0)
            leaf_ids[row] += bits


@compile_kernel(inline=True)
def _add_leaves(leaves: Array, outputs: uint64, leaf_ids: Array, rows: uint64, sums: Array) -> None:
    if outputs == 1:
        for row in range(rows):
            a, b, c, d = (leaf_ids[0, row], leaf_ids[1, row], leaf_ids[2, row], leaf_ids[3, row])
            sums[row] += (leaves[a] + leaves[b]) + (leaves[c] + leaves[d])
        return
    for row in range(rows):
        a, b = leaf_ids[0, row] * outputs, leaf_ids[1, row] * outputs
        c, d = leaf_ids[2, row] * outputs, leaf_ids[3, row] * outputs
        for k in range(outputs):
            sums[row * outputs + k] += leaves[a + k] + leaves[b + k] + leaves[c + k] + leaves[d + k]
