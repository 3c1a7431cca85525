"""Steps 2 to 4 of the Stochastic Schemata Exploiter: subsets, their schemata, and offspring."""

from collections.abc import Sequence
from functools import lru_cache
from heapq import heappush, heapreplace
from typing import NamedTuple

import numpy as np

from evofit.utils.arrays import Array, Rng


def find_best_subsets(losses: Sequence[float], count: int) -> Array:
    """Find the `count` subsets with the lowest mean of the ascending `losses`, best first.

    Returns a (count, k) mask over the first k individuals, the only ones that occur.
    The successors of a subset whose worst rank is k add k + 1, or replace k by it. Neither has a
    lower mean, so a heap yields the subsets in order.
    """
    n = len(losses)
    subsets = []
    # Mean, member bitmask, rank after the worst, sum, size. Ties go to better-ranked members.
    heap = [(losses[0], 1, 1, losses[0], 1)]
    for _ in range(min(count, 2**n - 1)):
        _, members, next_rank, total, size = heap[0]
        subsets.append(members)
        if next_rank == n:
            heapreplace(heap, (np.inf, 1 << n, n, 0.0, 1))
            continue
        bit = 1 << next_rank
        added = total + losses[next_rank]
        swapped = added - losses[next_rank - 1]
        heapreplace(heap, (added / (size + 1), members + bit, next_rank + 1, added, size + 1))
        heappush(heap, (swapped / size, members + (bit >> 1), next_rank + 1, swapped, size))
    return _unpack_bitmasks(tuple(subsets), max(subsets).bit_length())


@lru_cache(maxsize=256)
def _unpack_bitmasks(subsets: tuple[int, ...], width: int) -> Array:
    """Cached, because a converged population gives the same subsets in every generation."""
    bits = np.array(subsets, dtype=np.int64 if width < 63 else object)
    return np.asarray(bits[:, None] >> np.arange(width) & 1, dtype=bool)


class Schemata(NamedTuple):
    """Schema i holds, for each gene, the distinct values among `parents[members[i]]`."""

    parents: Array  # (k, genes), best first
    members: Array  # (schemata, k)

    @classmethod
    def from_ranked_genomes(cls, ranked: Array, losses: Array, count: int) -> Schemata:
        members = find_best_subsets(losses.tolist(), count)
        return cls(ranked[: members.shape[1]], members)

    def sample_offspring(self, rng: Rng) -> Array:
        """Return one child per schema, each gene uniform over that schema's set of values."""
        parents, members = self
        genes = np.arange(parents.shape[1])
        # Parents with equal values share one random key, so duplicates get no extra probability.
        indices = (parents[:, None] == parents).argmax(axis=0).T + len(parents) * genes[:, None]
        keys = rng.random((len(members), parents.size)).take(indices, axis=1)
        keys += members[:, None, :]
        offspring: Array = parents.take(keys.argmax(axis=2) * len(genes) + genes)
        return offspring

    def compute_value_probabilities(self, gene: int) -> tuple[Array, Array]:
        """Return the gene's distinct values, and their probabilities before mutation."""
        values, inverse = np.unique(self.parents[:, gene], return_inverse=True)
        has_value = self.members @ (inverse[:, None] == np.arange(len(values)))
        return values, (has_value / has_value.sum(axis=1, keepdims=True)).mean(axis=0)
