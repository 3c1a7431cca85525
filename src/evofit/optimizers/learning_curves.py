"""Forecasts of a trial's final losses from the start of its learning curve.

At each of a few checkpoints, a Gaussian process predicts a curve's remaining decrease from its
level, its slope and the trial's genes. The last checkpoint is fitted to complete trials. Each
earlier one is also fitted to the forecasts of trials that were pruned later.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from evofit.optimizers.gaussian_process import Kernel, invert_cholesky_factor
from evofit.optimizers.ranking import find_pareto_front
from evofit.space import GeneSpace
from evofit.utils.arrays import Array
from evofit.utils.concurrency import limit_blas_threads

# Fractions of the longest complete curve. Early checkpoints save the most, so they are densest.
_CHECKPOINTS = np.array([0.04, 0.08, 0.15, 0.3, 0.6])
_MIN_COMPLETE = 2  # curves, to estimate a variance
_MAX_COMPLETE, _MAX_PRUNED = 40, 60  # training curves, which bounds the cost of a fit
_OPTIMISM = 0.5  # standard deviations by which a trial is assumed to beat its forecast
_NOISE_FRACTION = 0.3  # of the decrease's variance that the genes do not explain
# The prior on the standard deviation of a whole curve's decrease, and its weight in trials.
_PRIOR_STD, _PRIOR_TRIALS = 1.0, 3
_TREND_STD = 0.5  # prior on the coefficients of level and slope
_MAX_SCALED_LOSS = 4.0  # so that one diverged trial does not dominate the fit
_MAX_LOSS = 1e100  # replaces infinity, so that losses can be averaged


class _LossScaler(NamedTuple):
    """An asinh transform per objective: linear near the best losses, logarithmic far from them."""

    origin: Array
    scale: Array

    def transform(self, losses: Array) -> Array:
        scaled = np.arcsinh((losses - self.origin) / self.scale)
        return np.asarray(np.clip(scaled, -_MAX_SCALED_LOSS, _MAX_SCALED_LOSS))

    def inverse_transform(self, scaled: Array) -> Array:
        return np.asarray(self.origin + self.scale * np.sinh(np.clip(scaled, -20, 20)))


def _compute_levels(steps: Array, losses: Array, checkpoint: float) -> Array:
    """Return (2, objectives): the smoothed curve at `checkpoint`, and at half as many reports."""
    count = min(int(steps.searchsorted(checkpoint)) + 1, len(steps))
    ends = count, max(count // 2, 1)
    return np.array([losses[end - max(end // 4, 1) : end].mean(axis=0) for end in ends])


def _compute_trends(levels: Array, scaler: _LossScaler, objective_count: int) -> Array:
    """Return (..., objectives, 3): 1, level and slope. An unreported objective has only the 1."""
    reported_count = len(scaler.origin)
    scaled = scaler.transform(levels[..., :reported_count])
    trends = np.zeros((*levels.shape[:-2], objective_count, 3))
    trends[..., 0] = 1
    trends[..., :reported_count, 1] = scaled[..., 0, :]
    trends[..., :reported_count, 2] = scaled[..., 0, :] - scaled[..., 1, :]
    return trends


def _predict_final(trends: Array, weights: Array, covariance: Array) -> tuple[Array, Array]:
    """Return the mean and variance of the scaled final losses."""
    mean = np.einsum("...i,...i", trends, weights)
    variance = np.einsum("...i,...ij,...j", trends, covariance, trends)
    return mean, np.maximum(variance, 1e-12)


@dataclass
class StoppingRule:
    """One genome's forecasts, as functions of its curve. It is small enough to send to a worker."""

    checkpoints: Array
    weights: Array  # (checkpoints, objectives, 3)
    covariances: Array  # (checkpoints, objectives, 3, 3)
    scaler: _LossScaler
    front: Array  # (points, objectives): the scaled final losses that a trial must improve on
    last_step: float

    def is_due(self, previous_step: float, step: float) -> bool:
        passed = self.checkpoints.searchsorted([previous_step, step], "right")
        return bool(passed[1] > passed[0] and step < self.last_step)

    def should_prune(self, steps: Array, losses: Array) -> bool:
        """Return whether some complete trial dominates even an optimistic forecast."""
        if losses.shape[1] < len(self.scaler.origin):
            return False
        k = self.checkpoints.searchsorted(steps[-1], "right") - 1
        levels = _compute_levels(steps, losses, steps[-1])
        trends = _compute_trends(levels, self.scaler, self.front.shape[1])
        mean, variance = _predict_final(trends, self.weights[k], self.covariances[k])
        return bool((self.front <= mean - _OPTIMISM * np.sqrt(variance)).all(axis=1).any())


@dataclass(eq=False)
class _Curve:
    features: Array
    steps: Array
    losses: Array
    final: Array | None
    _cache: tuple[bytes, Array] | None = field(default=None, init=False)

    def get_levels(self, checkpoints: Array) -> Array:
        if self._cache is None or self._cache[0] != checkpoints.tobytes():
            levels = [_compute_levels(self.steps, self.losses, step) for step in checkpoints]
            self._cache = checkpoints.tobytes(), np.array(levels)
        return self._cache[1]


class _DecreaseModel:
    """One objective at one checkpoint: final loss = level + linear trend + a process on genes."""

    def __init__(
        self, correlation: Array, trends: Array, finals: Array, variances: Array, prior_std: float
    ) -> None:
        changes = finals - trends[:, 1]
        self._offset = changes.mean()
        changes = changes - self._offset
        prior_squares, dof = _PRIOR_TRIALS * prior_std**2, _PRIOR_TRIALS + len(changes) - 1
        initial_variance = (prior_squares + changes @ changes) / dof
        # The intercept has a vague prior: a hundred times the process's variance.
        self._prior = np.array([100, *[_TREND_STD**2 / initial_variance] * 2])
        self._weighted = trends * self._prior
        noise = _NOISE_FRACTION + variances / initial_variance
        self._root = invert_cholesky_factor(correlation + self._weighted @ trends.T, noise)
        self._whitened = self._root @ changes
        dof -= int((variances > 0).sum())
        self._variance = (prior_squares + self._whitened @ self._whitened) / dof

    def compute_coefficients(self, correlation: Array) -> tuple[Array, Array]:
        """Return `_predict_final`'s weights and covariance from (genomes, curves) correlations."""
        projected = np.tile(self._root @ self._weighted, (len(correlation), 1, 1))
        projected[..., 0] += correlation @ self._root.T
        weights = self._whitened @ projected + [self._offset, 1, 0]
        prior = np.diag(self._prior + np.array([1 + _NOISE_FRACTION, 0, 0]))
        return weights, self._variance * (prior - projected.transpose(0, 2, 1) @ projected)


class _CheckpointModel(NamedTuple):
    curve_indices: Array  # the training curves
    models: list[_DecreaseModel]  # one per objective

    def compute_coefficients(self, correlation: Array) -> tuple[Array, Array]:
        parts = [m.compute_coefficients(correlation[:, self.curve_indices]) for m in self.models]
        weights, covariances = zip(*parts, strict=True)
        return np.stack(weights, axis=1), np.stack(covariances, axis=1)


class _CurveForecaster:
    """The models of all checkpoints, fitted to the given curves."""

    def __init__(self, kernel: Kernel, complete: list[_Curve], pruned: list[_Curve]) -> None:
        self._kernel = kernel
        first_step = min(curve.steps[0] for curve in complete)
        self.last_step = max(curve.steps[-1] for curve in complete)
        self.checkpoints = first_step + _CHECKPOINTS * (self.last_step - first_step)
        curves = complete + pruned
        finals = np.array([curve.final for curve in complete])
        self._objective_count = finals.shape[1]
        self._reported_count = min(finals.shape[1], *(curve.losses.shape[1] for curve in curves))
        self.report_scaler, self.final_scaler = self._fit_scalers(complete, finals)
        self.features = np.array([curve.features for curve in curves])
        correlation = kernel.compute_correlation(self.features, self.features)
        trends, reached = self._stack_trends(curves), self._find_last_checkpoints(curves)

        means, variances = np.zeros((2, len(curves), self._objective_count))
        means[: len(complete)] = self.final_scaler.transform(finals)
        has_final = np.arange(len(curves)) < len(complete)
        self._models: list[_CheckpointModel] = []
        for k in reversed(range(len(self.checkpoints))):
            rows = np.flatnonzero(has_final & (reached >= k))
            block, std = correlation[np.ix_(rows, rows)], _PRIOR_STD * (1 - _CHECKPOINTS[k]) ** 2
            models = [
                _DecreaseModel(block, trends[rows, k, j], means[rows, j], variances[rows, j], std)
                for j in range(self._objective_count)
            ]
            self._models.insert(0, _CheckpointModel(rows, models))
            if (new := ~has_final & (reached == k)).any():
                coefficients = self._models[0].compute_coefficients(correlation[new])
                means[new], variances[new] = _predict_final(trends[new, k], *coefficients)
                has_final |= new

    def _fit_scalers(self, complete: list[_Curve], finals: Array) -> tuple[_LossScaler, ...]:
        """Return scalers for reports and for final losses, which may be different metrics."""
        count = self._reported_count
        lasts = np.array([curve.losses[-1, :count] for curve in complete])
        levels = np.vstack([curve.get_levels(self.checkpoints)[:, 0, :count] for curve in complete])
        scale, final_scale = _estimate_scale(np.vstack([levels, lasts])), _estimate_scale(finals)
        final_scale[:count] *= scale / _estimate_scale(lasts)
        return _LossScaler(lasts.min(axis=0), scale), _LossScaler(finals.min(axis=0), final_scale)

    def _stack_trends(self, curves: list[_Curve]) -> Array:
        levels = [c.get_levels(self.checkpoints)[..., : self._reported_count] for c in curves]
        return _compute_trends(np.array(levels), self.report_scaler, self._objective_count)

    def _find_last_checkpoints(self, curves: list[_Curve]) -> Array:
        """Return the index of each curve's last checkpoint; 0 if it ended before the first."""
        passed = self.checkpoints.searchsorted([curve.steps[-1] for curve in curves], "right")
        return np.asarray(np.maximum(passed - 1, 0))

    def forecast_curves(self, curves: list[_Curve]) -> tuple[Array, Array]:
        features = np.array([curve.features for curve in curves])
        correlation = self._kernel.compute_correlation(features, self.features)
        trends, reached = self._stack_trends(curves), self._find_last_checkpoints(curves)
        mean, variance = np.empty((2, len(curves), self._objective_count))
        for k in np.unique(reached):
            rows = reached == k
            coefficients = self._models[k].compute_coefficients(correlation[rows])
            mean[rows], variance[rows] = _predict_final(trends[rows, k], *coefficients)
        unscale = self.final_scaler.inverse_transform
        return unscale(mean), unscale(mean + np.sqrt(variance))

    def make_stopping_rule(self, features: Array, front: Array) -> StoppingRule:
        correlation = self._kernel.compute_correlation(features, self.features)
        coefficients = [model.compute_coefficients(correlation) for model in self._models]
        weights, covariances = (np.concatenate(part) for part in zip(*coefficients, strict=True))
        front = self.final_scaler.transform(front)
        return StoppingRule(
            self.checkpoints, weights, covariances, self.report_scaler, front, self.last_step
        )


def _estimate_scale(losses: Array) -> Array:
    """Return each column's median positive distance from its minimum, or 1 if it is constant."""
    excess = losses - losses.min(axis=0)
    return np.array([np.median(column[column > 0]) if column.any() else 1.0 for column in excess.T])


class LearningCurves:
    """The curves of a search's trials. Its output depends only on them and their order."""

    def __init__(self, genes: GeneSpace) -> None:
        self._genes, self._kernel = genes, Kernel(genes)
        self._complete: list[_Curve] = []
        self._pruned: dict[bytes, _Curve] = {}
        self._front: Array | None = None
        self._forecaster: _CurveForecaster | None = None

    def add_curve(
        self, genome: Array, steps: ArrayLike, losses: Array, final: ArrayLike | None
    ) -> None:
        """`losses` is (steps, reported objectives). `final` is None for a pruned trial."""
        if np.isnan(losses).any():
            return
        finals = None if final is None else np.atleast_1d(final).clip(-_MAX_LOSS, _MAX_LOSS)
        features = self._kernel.encode_genomes(genome[None])[0]
        losses = losses.clip(-_MAX_LOSS, _MAX_LOSS)
        curve = _Curve(features, np.asarray(steps, float), losses, finals)
        if finals is None:
            self._pruned[self._genes.make_keys(genome[None])[0]] = curve
        else:
            self._complete = [*self._complete[1 - _MAX_COMPLETE :], curve]
            points = finals[None] if self._front is None else np.vstack([self._front, finals])
            self._front = np.unique(points[find_pareto_front(points)], axis=0)
        self._forecaster = None

    def make_stopping_rule(self, genome: Array) -> StoppingRule | None:
        """Return None until enough trials are complete."""
        if (forecaster := self._get_forecaster()) is None or self._front is None:
            return None
        features = self._kernel.encode_genomes(genome[None])
        with limit_blas_threads():
            return forecaster.make_stopping_rule(features, self._front)

    def forecast_final_losses(self, keys: list[bytes]) -> tuple[list[int], Array, Array] | None:
        """Return the indices of pruned trials in `keys`, their forecasts, and those plus 1 std."""
        rows = [i for i, key in enumerate(keys) if key in self._pruned]
        if not rows or (forecaster := self._get_forecaster()) is None:
            return None
        return rows, *forecaster.forecast_curves([self._pruned[keys[i]] for i in rows])

    def _get_forecaster(self) -> _CurveForecaster | None:
        if self._forecaster is None and len(self._complete) >= _MIN_COMPLETE:
            pruned = list(self._pruned.values())[-_MAX_PRUNED:]
            with limit_blas_threads():
                self._forecaster = _CurveForecaster(self._kernel, self._complete, pruned)
        return self._forecaster
