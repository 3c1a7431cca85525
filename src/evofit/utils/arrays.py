"""Array type aliases and seeded random generators."""

import secrets
import zlib
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evofit.utils.errors import EvofitError

type Array = NDArray[Any]
type Rng = np.random.Generator


def make_rng(seed: int, purpose: str, index: int = 0) -> Rng:
    """Return a generator that depends only on the arguments, so any worker can rebuild it.

    `purpose` is hashed into the seed: changing it changes results and breaks resumed runs.
    """
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), index])


def resolve_seed(seed: Any, parameter: str = "random_state") -> int:
    """Return `seed` as an integer, or a new random seed for None. Errors name `parameter`."""
    if seed is None:
        return secrets.randbits(31)
    if isinstance(seed, np.random.RandomState):
        return int(seed.randint(2**31 - 1))
    if isinstance(seed, np.random.Generator):
        return int(seed.integers(2**31 - 1))
    if not isinstance(seed, Integral) or seed < 0:
        raise EvofitError(f"{parameter} must be None or an integer >= 0; got {seed!r}.")
    return int(seed)


def sample_indices(count: int, max_count: int, rng: Rng) -> Array:
    """Return up to `max_count` distinct indices below `count`, sorted."""
    if count <= max_count:
        return np.arange(count)
    return np.sort(rng.choice(count, max_count, replace=False))
