"""The paired comparison of two models' losses."""

from typing import NamedTuple

import numpy as np

from evofit.utils.arrays import Array


class PairedTest(NamedTuple):
    """`z_score` takes its variance under the null hypothesis of a zero mean, so it is finite."""

    mean: float
    standard_error: float
    z_score: float


def run_paired_test(differences: Array) -> PairedTest:
    """Test the mean of (n,) independent paired differences against 0."""
    return PairedTest(
        float(differences.mean()),
        float(differences.std() / len(differences) ** 0.5),
        float(differences.sum() / (np.linalg.norm(differences) + 1e-30)),
    )
