"""Scores an aggregate by what it adds to an additive model of the features accepted so far.

The reference is a ridge GLM on normal scores and their hinges. An aggregate's fitness is Rao's
score test for adding it: its part that the present features cannot predict, against the residuals.
A marginal test would miss most gains, since a better window is highly correlated with a worse one.
The first rows select aggregates, and the others confirm them.
"""

from statistics import NormalDist

import numpy as np

from evofit.utils.arrays import Array
from evofit.utils.jit import compile_kernel

_PROBABILITIES = (np.arange(24) + 0.5) / 24
_NORMAL_SCORES = np.array([NormalDist().inv_cdf(p) for p in _PROBABILITIES], np.float32)
_QUANTILE_ROW_COUNT = 600
_L2_PENALTY = 10.0  # in rows
_NOVELTY_PENALTY = 0.003  # of an aggregate's variance, so that rounding noise cannot be selected
_MAX_STEP = 3.0  # of a Newton iteration, on the link's scale


def normalize_values(values: Array) -> Array:
    """Return float32 normal scores, interpolated between sample quantiles; 0 for NaN."""
    sample = np.sort(values[:: 1 + len(values) // _QUANTILE_ROW_COUNT])
    count = int(sample.searchsorted(np.inf))
    scores = np.zeros(len(values), np.float32)
    if count:
        knots = sample[(_PROBABILITIES * count).astype(np.intp)].astype(np.float32)
        knots[np.abs(knots) < 1e-20] = 0  # decays underflow, and the slopes would overflow
        _interpolate(values.astype(np.float32, copy=False), knots, _NORMAL_SCORES, scores)
    return scores


@compile_kernel()
def _interpolate(values: Array, knots: Array, levels: Array, scores: Array) -> None:
    """Sum one clipped ramp per pair of distinct knots. Tied knots share their middle level."""
    start, previous_knot, previous_level = 0, knots[0], levels[0]
    for end in range(len(knots)):
        if end + 1 < len(knots) and knots[end + 1] == knots[end]:
            continue
        knot, level = knots[end], levels[(start + end) // 2]
        slope = (level - previous_level) / (knot - previous_knot) if start else np.float32(0)
        offset = np.float32(0) if start else level
        for i in range(len(values)):
            ramp = (min(max(values[i], previous_knot), knot) - previous_knot) * slope + offset
            scores[i] += ramp if values[i] == values[i] else np.float32(0)
        start, previous_knot, previous_level = end + 1, knot, level


def expand_basis(values: Array) -> list[Array]:
    """Return the GLM's terms for one feature: its normal scores, a hinge, and its missingness."""
    scores, is_missing = normalize_values(values), np.isnan(values)
    terms = [scores, np.abs(scores)]
    return [*terms, is_missing.astype(np.float32)] if is_missing.any() else terms


class ScoreTest:
    """`targets` has shape (outputs, rows), and each output has its own GLM with the given `link`.

    Features are passed as normal scores of shape (features, rows).
    """

    def __init__(
        self, terms: list[Array], targets: Array, weights: Array, link: str, selection_count: int
    ) -> None:
        self._targets, self._link = targets.astype(np.float32), link
        self._weights = (weights / weights.mean()).astype(np.float32)
        self._selection, self._confirmation = slice(selection_count), slice(selection_count, None)
        means = self._targets @ self._weights / len(weights)
        if link != "identity":
            means = means.clip(1e-6, 1 - 1e-6 if link == "logit" else None)
            means = np.log(means / (1 - means) if link == "logit" else means)
        self._intercepts = means[:, None]
        self._selected: list[Array] = []
        self._basis = np.ones((1, len(weights)), np.float32)
        self._coefficients = np.zeros((len(targets), 1), np.float32)
        self.refit(terms, iteration_count=4)

    def refit(self, new_terms: list[Array], iteration_count: int = 2) -> None:
        """Add terms to the GLMs, and run Newton's method from the previous coefficients."""
        self._basis = basis = np.vstack([self._basis, *new_terms], dtype=np.float32)
        self._coefficients = np.pad(self._coefficients, ((0, 0), (0, len(new_terms))))
        self._update_residuals()
        for _ in range(1 if self._link == "identity" else iteration_count):
            for k, coefficients in enumerate(self._coefficients):
                penalty = _L2_PENALTY * self._hessian[k].mean()
                gradient = basis @ self._residuals[k] - penalty * coefficients
                step = np.linalg.solve(_compute_gram(basis, self._hessian[k]), gradient)
                change = np.quantile(np.abs(step.astype(np.float32) @ basis[:, ::8]), 0.99)
                coefficients += step * min(1, _MAX_STEP / (change + 1e-30))
            self._update_residuals()
        self._mean_hessian, self._selected = self._hessian.mean(axis=0), []
        self._inverse_gram = np.linalg.inv(_compute_gram(basis, self._mean_hessian))

    def _update_residuals(self) -> None:
        predicted = self._intercepts + self._coefficients @ self._basis
        variances = np.ones_like(predicted)
        if self._link == "log":
            variances = predicted = np.exp(predicted.clip(-15, 15))
        elif self._link == "logit":
            predicted = 0.5 + 0.5 * np.tanh(predicted / 2)
            variances = predicted * (1 - predicted) + np.float32(1e-6)
        self._residuals = self._weights * (self._targets - predicted)
        self._hessian = self._weights * variances

    def orthogonalize(self, features: Array) -> Array:
        """Return the residuals of a weighted regression of each feature on the GLM's terms."""
        coefficients = (features * self._mean_hessian) @ self._basis.T @ self._inverse_gram
        orthogonal: Array = features - coefficients.astype(np.float32) @ self._basis
        for selected in self._selected:
            self._project_out(selected, orthogonal)
        return orthogonal

    def _project_out(self, selected: Array, features: Array) -> None:
        weighted = self._mean_hessian * selected
        features -= np.outer(features @ weighted / (weighted @ selected + 1e-9), selected)

    def _compute_scores(self, orthogonal: Array) -> tuple[Array, Array]:
        """Return the scores and their variances on the selection rows, each (features, outputs)."""
        residuals, orthogonal = self._residuals[:, self._selection], orthogonal[:, self._selection]
        squares, hessian = residuals * residuals, self._hessian[:, self._selection]
        # The mean of the empirical and the model-based variance; neither is robust alone.
        squares = (squares + hessian * (squares.sum(axis=1) / hessian.sum(axis=1))[:, None]) / 2
        floor = _NOVELTY_PENALTY * squares.sum(axis=1) + 1e-30
        return orthogonal @ residuals.T, (orthogonal * orthogonal) @ squares.T + floor

    def compute_fitness(self, orthogonal: Array) -> Array:
        """Return each feature's z-score on the selection rows."""
        scores, variances = self._compute_scores(orthogonal)
        # Less what the additional outputs contribute by chance.
        chi_squares = (scores * scores / variances).sum(axis=1) - 1.5 * (scores.shape[1] - 1)
        return np.asarray(np.sqrt(chi_squares.clip(0)))

    def compute_confirmation(self, orthogonal: Array) -> tuple[float, float]:
        """Return one feature's z-score and R² of the residuals on the confirmation rows, for the
        direction that the selection rows gave."""
        scores, variances = self._compute_scores(orthogonal[None])
        steps = (scores / variances).T * orthogonal[self._confirmation]
        residuals = self._residuals[:, self._confirmation]
        products = (steps * residuals).sum(axis=0, dtype=float)
        norms = np.square(steps, dtype=float).sum() * np.square(residuals, dtype=float).sum()
        z_score = products.sum() / (np.linalg.norm(products) + 1e-30)
        return float(z_score), float(products.sum() ** 2 / (norms + 1e-30))

    def compute_group_gain(self, codes: Array) -> float:
        """Return the fraction of the confirmation rows' squared residuals that is explained by the
        mean residuals of their groups among the selection rows."""
        selection, confirmation, explained = self._selection, self._confirmation, 0.0
        for residuals, hessian in zip(self._residuals, self._hessian, strict=True):
            sums, mass = (
                np.bincount(codes[selection], x[selection], codes.max() + 1)
                for x in (residuals, hessian)
            )
            changes = (
                hessian[confirmation]
                * (sums / (mass + _L2_PENALTY * hessian.mean()))[codes[confirmation]]
            )
            explained += max(changes @ residuals[confirmation], 0) ** 2 / (
                changes @ changes + 1e-30
            )
        return explained / (float(np.square(self._residuals[:, confirmation]).sum()) + 1e-30)

    def subtract_effect(self, selected: Array, others: Array) -> None:
        """Take a Newton step on an orthogonal feature, and orthogonalize `others` in place."""
        changes = self._hessian * selected
        self._residuals -= (
            changes * (self._residuals @ selected / (changes @ selected + 1e-9))[:, None]
        )
        self._selected.append(selected)
        self._project_out(selected, others)


def _compute_gram(basis: Array, hessian: Array) -> Array:
    scaled = basis * np.sqrt(hessian)
    return np.asarray(scaled @ scaled.T + _L2_PENALTY * hessian.mean() * np.eye(len(basis)))
