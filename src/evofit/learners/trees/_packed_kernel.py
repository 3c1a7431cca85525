"""The compiled kernel that sums packed trees."""

from numpy import uint32

from evofit.utils.arrays import Array
from evofit.utils.jit import compile_kernel

BLOCK_ROWS = 256
_MAX_SWEPT_NODES = 200


@compile_kernel()
def add_trees(
    X: Array,
    sums: Array,
    block: Array,
    nodes: Array,
    feature: Array,
    threshold: Array,
    left: Array,
    value: Array,
    starts: Array,
    outputs: Array,
) -> None:
    """Add to `sums`, of shape (outputs, rows). Each tree processes a block of rows at a time.

    `block`, (features, rows), and `nodes` are buffers; allocating them here slows compilation.
    """
    for first in range(0, len(X), BLOCK_ROWS):
        n = BLOCK_ROWS if first + BLOCK_ROWS < len(X) else len(X) - first
        for r in range(n):
            for j in range(X.shape[1]):
                block[j, r] = X[first + r, j]
        for tree in range(len(outputs)):
            root, end = starts[tree], starts[tree + 1]
            for r in range(n):
                nodes[r] = root
            if end - root <= _MAX_SWEPT_NODES and n >= 32:
                # Testing every node on every row has no branch and no gather, so it vectorizes.
                for node in range(root, end):
                    child, cutoff, current = left[node], threshold[node], uint32(node)
                    if child != current:
                        # XOR, because a conditional compiles to a masked store, 4 times as slow.
                        to_left = uint32(current ^ child)
                        to_right = uint32(current ^ (child + uint32(1)))
                        column = block[feature[node]]
                        for r in range(n):
                            flip = to_right if column[r] > cutoff else to_left
                            nodes[r] ^= flip if nodes[r] == current else uint32(0)
            else:
                moved = uint32(1)
                while moved:
                    moved = uint32(0)
                    for r in range(n):
                        current = nodes[r]
                        goes_right = uint32(block[feature[current], r] > threshold[current])
                        following = uint32(left[current] + goes_right)
                        moved |= following ^ current
                        nodes[r] = following
            for k in range(value.shape[1]):
                total = sums[outputs[tree] + k, first:]
                for r in range(n):
                    total[r] += value[nodes[r], k]
