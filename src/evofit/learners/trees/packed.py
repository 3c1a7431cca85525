"""Decision trees from any library as plain arrays.

A stored model then needs none of the libraries, and predicts faster than they do. A tree's root
comes first, and a node's children are adjacent: `left` and `left + 1`. A row goes right if its
feature is above the threshold. A leaf is its own `left`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from evofit.onnx_export import Tensor, hstack
from evofit.utils.arrays import Array
from evofit.utils.serialization import check_arrays, check_integrity


class Tree(NamedTuple):
    """An unpacked tree: the root is node 0, parents precede children, and leaves have left < 0."""

    feature: Array
    threshold: Array  # a row goes left if its feature is at most this
    left: Array
    right: Array
    value: Array  # (nodes, width); added to outputs from `output` on
    output: int = 0


def pack_trees(trees: list[Tree], base: Array, n_features: int) -> dict[str, Any]:
    """Return the state of the model `base` + the sum of `trees`."""
    sizes = np.array([len(tree.left) for tree in trees])
    roots = sizes.cumsum() - sizes
    arrays = (np.concatenate([tree[i] for tree in trees]) for i in range(5))
    feature, threshold, left, right, value = arrays
    inner = np.flatnonzero(left >= 0)
    tree_indices = np.repeat(np.arange(len(trees)), sizes)[inner]
    # Each earlier tree has one root, and each earlier inner node two children.
    first_child = 2 * np.arange(len(inner)) + tree_indices + 1
    new_index = np.arange(len(left))
    new_index[left[inner] + roots[tree_indices]] = first_child
    new_index[right[inner] + roots[tree_indices]] = first_child + 1

    packed_feature = np.zeros(len(left), np.uint32)
    packed_left = np.arange(len(left), dtype=np.uint32)
    packed_threshold = np.full(len(left), np.inf, np.float32)
    packed_value = np.empty_like(value, np.float32)
    packed_feature[new_index[inner]], packed_left[new_index[inner]] = feature[inner], first_child
    rounded = threshold[inner].astype(np.float32)
    rounded = np.where(rounded > threshold[inner], np.nextafter(rounded, -np.inf), rounded)
    packed_threshold[new_index[inner]] = rounded
    packed_value[new_index] = value
    return {
        "feature": packed_feature,
        "threshold": packed_threshold,
        "left": packed_left,
        "value": packed_value,
        "starts": np.append(roots, len(left)).astype(np.uint32),
        "outputs": np.array([tree.output for tree in trees], np.uint32),
        "base": np.asarray(base, np.float32),
        "n_features": n_features,
    }


def make_tree_predictor(state: dict[str, Any]) -> Callable[[Array], Array]:
    """Return a function from float32 (rows, features) to the sums, (rows, outputs)."""
    from evofit.learners.trees._packed_kernel import BLOCK_ROWS, add_trees

    arrays = [state[key] for key in ("feature", "threshold", "left", "value", "starts", "outputs")]
    _check_bounds(state)

    def predict(X: Array) -> Array:
        check_integrity(X.shape[1] == state["n_features"], "its trees expect another feature count")
        sums = np.repeat(state["base"][:, None], len(X), axis=1)
        block = np.empty((X.shape[1], min(BLOCK_ROWS, len(X))), np.float32)
        add_trees(X, sums, block, np.empty(BLOCK_ROWS, np.uint32), *arrays)
        return sums.T

    return predict


def export_trees(state: dict[str, Any], X: Tensor) -> Tensor:
    _check_bounds(state)
    left, starts = state["left"].astype(np.int64), state["starts"].astype(np.int64)
    tree = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    is_leaf = left == np.arange(len(left))
    node, child = np.arange(len(left)) - starts[tree], np.where(is_leaf, 0, left - starts[tree])
    # Most of a forest's leaves vote for one class. Each needs an entry, even if it is zero.
    is_listed = (state["value"] != 0) | (np.arange(state["value"].shape[1]) == 0)
    leaves, offsets = np.nonzero(is_leaf[:, None] & is_listed)
    # onnxruntime stores a node's "false" child next to it. Negating the comparison, on -X, puts
    # the larger subtree there, which saves a fifth of the time.
    sizes, threshold = _count_leaves(left), state["threshold"]
    flipped = ~is_leaf & (sizes[left] > sizes[left + ~is_leaf])
    threshold = np.where(flipped, np.nextafter(-threshold, -np.inf), threshold)
    sums = hstack([X, -X]).apply(
        "TreeEnsembleRegressor",
        domain="ai.onnx.ml",
        n_targets=len(state["base"]),
        nodes_treeids=tree,
        nodes_nodeids=node,
        nodes_modes=np.where(is_leaf, b"LEAF", b"BRANCH_LEQ"),
        nodes_featureids=state["feature"] + flipped * state["n_features"],
        nodes_values=np.where(is_leaf, 0, threshold),
        nodes_truenodeids=child + flipped,
        nodes_falsenodeids=child + ~(is_leaf | flipped),
        target_treeids=tree[leaves],
        target_nodeids=node[leaves],
        target_ids=state["outputs"][tree[leaves]] + offsets,
        target_weights=state["value"][leaves, offsets],
    )
    # Not as `base_values`, which onnxruntime omits for an output that no leaf has added to.
    base: Array = state["base"]
    return sums + base if base.any() else sums


def _count_leaves(left: Array) -> Array:
    """Return the number of leaves under each node."""
    is_inner = left != np.arange(len(left))
    sizes, pending = (~is_inner).astype(np.int64), np.flatnonzero(is_inner)
    while len(pending):
        first, second = sizes[left[pending]], sizes[left[pending] + 1]
        ready = (first > 0) & (second > 0)
        sizes[pending], pending = (first + second) * ready, pending[~ready]
    return np.asarray(sizes)


def _check_bounds(state: dict[str, Any]) -> None:
    """Validate every index, since the kernel checks none and a stored model is untrusted."""
    lengths = check_arrays(
        state,
        feature="uint32 nodes",
        threshold="float32 nodes",
        left="uint32 nodes",
        value="float32 nodes width",
        starts="uint32 ends",
        outputs="uint32 trees",
        base="float32 outputs",
    )
    left, starts = state["left"], state["starts"].astype(np.int64)
    nodes, sizes = np.arange(len(left)), np.diff(starts)
    is_partition = len(sizes) == lengths["trees"] > 0 and (starts[0], starts[-1]) == (0, len(left))
    check_integrity(is_partition and (sizes > 0).all(), "its trees overlap")
    check_integrity(state["feature"].max() < state["n_features"], "a feature index is out of range")
    last_output = int(state["outputs"].max()) + lengths["width"]
    check_integrity(last_output <= lengths["outputs"], "an output index is out of range")
    points_forward = (left > nodes) & (left < np.repeat(starts[1:], sizes) - 1)
    is_valid = np.where(left == nodes, state["threshold"] == np.inf, points_forward)
    check_integrity(is_valid.all(), "a child index is outside its tree")
