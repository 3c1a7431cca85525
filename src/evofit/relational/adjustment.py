"""Removes a category's effect from a number, using only earlier events.

A score says more about a student once the test's difficulty is taken out, and goals say more
about a team once the opponent's strength is. The model is value = key effect + level effect, fitted
by one pass of stochastic gradient descent in time order, as Elo ratings are.
"""

import numpy as np

from evofit.utils.arrays import Array
from evofit.utils.jit import compile_kernel

_MIN_LEARNING_RATE = 0.05  # so that effects can drift
_PRIOR_COUNT = 4  # the first learning rate is its inverse


def adjust_values(values: Array, keys: Array, levels: Array) -> Array:
    """Return each value less its level's effect so far. The events are in time order."""
    key_state, level_state = (np.zeros((codes.max(initial=0) + 2, 2)) for codes in (keys, levels))
    adjusted = values.copy()
    _subtract_effects(adjusted, keys + 1, levels, key_state, level_state)
    return adjusted


@compile_kernel()
def _subtract_effects(
    values: Array, keys: Array, levels: Array, key_state: Array, level_state: Array
) -> None:
    """Each state has an effect and a count per code. A new key starts at the running mean."""
    mean, count = 0.0, 0
    for i in range(len(values)):
        value, key, level = values[i], keys[i], levels[i]
        if value == value:
            count += 1
            mean += (value - mean) / count
            if not key_state[key, 1]:
                key_state[key, 0] = mean
            values[i] = value - level_state[level, 0]
            error = values[i] - key_state[key, 0]
            key_state[key, 0] += error * max(
                1 / (key_state[key, 1] + _PRIOR_COUNT), _MIN_LEARNING_RATE
            )
            level_state[level, 0] += error * max(
                1 / (level_state[level, 1] + _PRIOR_COUNT), _MIN_LEARNING_RATE
            )
            key_state[key, 1] += 1
            level_state[level, 1] += 1
