"""Variance-stabilising transforms of the target. They are odd functions, defined for any sign."""

from typing import NamedTuple

import numpy as np

from evofit.utils.arrays import Array

TRANSFORM_NAMES = ("none", "sqrt", "log")


class TargetTransform(NamedTuple):
    """`name` is one of `TRANSFORM_NAMES`. "log" is `log(1 + y / offset)`."""

    name: str
    offset: float

    @classmethod
    def fit(cls, name: str, values: Array) -> TargetTransform:
        """Choose the offset: negligible for positive values, and else a small typical value."""
        magnitudes = np.abs(values[np.abs(values) > 0])
        if not len(magnitudes):
            return cls(name, 1.0)
        if np.mean(values <= 0) < 1e-4:
            return cls(name, float(np.quantile(magnitudes, 1e-3)) / 10)
        return cls(name, float(np.quantile(magnitudes, 0.25)))

    def transform_values(self, values: Array) -> Array:
        if self.name == "none":
            return values
        size = np.abs(values)
        size = np.sqrt(size) if self.name == "sqrt" else np.log1p(size / self.offset)
        return np.asarray(np.copysign(size, values))

    def invert_values(self, values: Array) -> Array:
        if self.name == "none":
            return values
        size = np.abs(values)
        size = size * size if self.name == "sqrt" else self.offset * np.expm1(size.clip(max=200))
        return np.asarray(np.copysign(size, values))
