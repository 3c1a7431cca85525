"""Gradient boosting of lookup tables. Each round updates every term, with one line search."""

from itertools import combinations

import numpy as np

from evofit.learners.additive._kernels import add_lookups, fill_histograms, find_directions
from evofit.learners.additive.terms import Term
from evofit.learners.base import Fold
from evofit.objectives.losses import Pinball
from evofit.space import Params
from evofit.tables.encoded import FeatureKind
from evofit.utils.arrays import Array

_HESSIAN_PERIOD = 5  # rounds between updates of the Hessian's histograms
_MAX_STEP, _WARMUP_ROUNDS = 1.0, 100
_MAX_PAIRED_FEATURES = 32
_MAX_SCREENING_ROWS = 20_000
_MAX_SCREENING_VALUES = 4_000_000  # rows × pairs at a time


class _Layout:
    """The terms' cells, concatenated. `ranks` orders each binned column's categories."""

    def __init__(self, fold: Fold, columns: list[tuple[int, ...]], ranks: dict[int, Array]) -> None:
        self.columns, self._ranks, specs = columns, ranks, fold.fields
        self.shapes = [tuple(specs[j].level_count for j in term) for term in columns]
        self.sizes = np.array([np.prod(shape) for shape in self.shapes], np.int64)
        self.starts = np.append(0, self.sizes.cumsum())
        widths = [
            shape[1] if len(term) == 2 else specs[term[0]].kind != FeatureKind.CATEGORY
            for term, shape in zip(columns, self.shapes, strict=True)
        ]
        signs = [fold.monotonic_signs.get(term[0], 0) for term in columns]
        self.terms = np.column_stack([self.starts[:-1], self.starts[1:], widths, signs])

    def find_cells(self, bins: Array) -> Array:
        """Return each row's cell in each term, (terms, rows), from `bins`, (columns, rows)."""
        cells = np.empty((len(self.columns), bins.shape[1]), np.uint32)
        for row, term, shape in zip(cells, self.columns, self.shapes, strict=True):
            first, *second = (
                self._ranks[j][bins[j]] if j in self._ranks else bins[j] for j in term
            )
            row[:] = first * shape[1] + second[0] if second else first
        return cells

    def split_tables(self, tables: Array) -> list[Term]:
        terms = []
        for columns, shape, start in zip(self.columns, self.shapes, self.starts, strict=False):
            table = tables[:, start : start + np.prod(shape)].T.reshape(*shape, -1)
            for axis, j in enumerate(columns):
                table = table.take(self._ranks[j], axis) if j in self._ranks else table
            terms.append(Term(columns, table))
        return terms


class AdditiveBooster:
    """Scores have shape (outputs, rows). Binned column `j + numeric_count` is `j`, coarser."""

    def __init__(self, params: Params, fold: Fold) -> None:
        self._params, self._fold = params, fold
        self._bins = [np.ascontiguousarray(X.T, np.uint32) for X in (fold.X, fold.X_valid)]
        self._output_count, self._ranks = fold.shape.output_count, dict[int, Array]()
        intercept = fold.objective.apply_link(fold.baseline).astype(float)
        self.intercept = intercept[1:] - intercept[0] if fold.shape.n_classes == 2 else intercept
        self._scores = [np.repeat(self.intercept[:, None], x.shape[1], 1) for x in self._bins]
        self._targets = fold.targets[:, -self._output_count :]
        self._round_count = 0
        self._l2 = params["l2"] * self._compute_derivatives()[1].mean()
        self.tables = np.zeros((self._output_count, 0))
        self._set_terms([(j,) for j in range(fold.numeric_count)])

    def predict_validation_rows(self) -> Array:
        return self._fold.objective.apply_inverse_link(self._scores[1].T)

    def run_round(self) -> None:
        params, layout, (cells, valid_cells) = self._params, self.layout, self._cells
        gradient, hessian = self._compute_derivatives()
        fill_histograms(cells, layout.starts, gradient, self._histograms[0])
        if self._round_count % _HESSIAN_PERIOD == 0 or not self._histograms[1].any():
            fill_histograms(cells, layout.starts, hessian, self._histograms[1])
        self._round_count += 1
        settings = self._get_settings(params["pair_greediness"])
        direction, gains = self._find_directions(layout, self._histograms, self.tables, settings)
        gains[:, self._fold.numeric_count :] *= params["pair_weight"]
        weights = (gains / (gains.max() + 1e-300)) ** params["sparsity"]
        weights[:, self._fold.numeric_count :] *= params["pair_weight"]
        direction *= weights.repeat(layout.sizes, axis=1)
        self._clip_to_constraints(direction)
        change = np.zeros_like(gradient)
        add_lookups(cells, layout.starts, direction, change)
        newton_step = -float(np.vdot(gradient, change)) / (
            np.vdot(hessian * change, change) + 1e-300
        )
        # Noisy tables overfit within a few full steps, so the first rounds take small ones.
        rate = params["learning_rate"] * min(1, self._round_count / _WARMUP_ROUNDS)
        step = float(np.clip(rate * newton_step, 0, _MAX_STEP))
        # The intercept takes a Newton step too, since no term's direction changes the mean.
        shift = -0.5 * (gradient + step * hessian * change).sum(axis=1) / hessian.sum(axis=1)
        direction *= step
        self.tables = self.tables + direction
        self.intercept = self.intercept + (shift := shift.clip(-0.5, 0.5))
        self._scores[0] += step * change + shift[:, None]
        self._scores[1] += shift[:, None]
        add_lookups(valid_cells, layout.starts, direction, self._scores[1])

    def add_pairs(self, count: int) -> None:
        """Add the pairs that interact most in the residuals, as in FAST (Lou et al., 2013)."""
        fold, layout, offset = self._fold, self.layout, self._fold.numeric_count
        variances = (self.tables**2 * self._histograms[1]).sum(axis=0)
        ranked = (-np.add.reduceat(variances, layout.starts[:-1])[:offset]).argsort(kind="stable")
        features = [j for j in ranked.tolist() if fold.fields[j + offset].level_count]
        features = sorted(features[:_MAX_PAIRED_FEATURES])
        in_use = {j for term in layout.columns for j in term}
        for j in features:
            if fold.fields[j].kind == FeatureKind.CATEGORY and j + offset not in in_use:
                main_effect = self.tables[-1, layout.starts[j] : layout.starts[j + 1]]
                self._ranks[j + offset] = main_effect.argsort(kind="stable").argsort()
        pairs: list[tuple[int, ...]] = [*combinations([j + offset for j in features], 2)]
        pairs = [pair for pair in pairs if pair not in layout.columns]
        rows = slice(None, None, 1 + len(fold.y) // _MAX_SCREENING_ROWS)
        derivatives = [np.ascontiguousarray(x[:, rows]) for x in self._compute_derivatives()]
        settings, scores = self._get_settings(4), []
        size = max(1, _MAX_SCREENING_VALUES // (derivatives[0].shape[1] + 1000 * len(self.tables)))
        for start in range(0, len(pairs), size):
            screened = _Layout(fold, pairs[start : start + size], self._ranks)
            cells = screened.find_cells(self._bins[0][:, rows])
            histograms = np.empty((2, self._output_count, screened.starts[-1]))
            for values, sums in zip(derivatives, histograms, strict=True):
                fill_histograms(cells, screened.starts, values, sums)
            gains = self._find_directions(screened, histograms, histograms[0], settings)[1]
            scores += gains.sum(axis=0).tolist()
        best = np.argsort(scores, kind="stable")[::-1][:count]
        self._set_terms(layout.columns + [pairs[i] for i in best])

    def _set_terms(self, columns: list[tuple[int, ...]]) -> None:
        self.layout = layout = _Layout(self._fold, columns, self._ranks)
        self._cells = [layout.find_cells(bins) for bins in self._bins]
        self.tables = np.pad(self.tables, ((0, 0), (0, layout.starts[-1] - self.tables.shape[1])))
        self._histograms = np.zeros((2, *self.tables.shape))

    def _get_settings(self, pair_greediness: int) -> Array:
        return np.array(
            [self._l2, self._params["greediness"], pair_greediness, self._params["category_l2"]]
        )

    @staticmethod
    def _find_directions(
        layout: _Layout, histograms: Array, tables: Array, settings: Array
    ) -> tuple[Array, Array]:
        direction, gains = np.empty_like(tables), np.empty((len(tables), len(layout.terms)))
        find_directions(layout.terms, histograms, tables, settings, direction, gains)
        return direction, gains

    def _compute_derivatives(self) -> tuple[Array, Array]:
        """Return the weighted gradient and Hessian of the loss, each (outputs, rows)."""
        objective, weights = self._fold.objective, self._fold.weights
        predicted = objective.apply_inverse_link(self._scores[0].T)[:, -self._output_count :]
        gradient = objective.compute_gradient(self._targets, predicted).T * weights
        hessian = (objective.compute_hessian(predicted).T + 1e-9) * weights
        if isinstance(objective, Pinball):  # its curvature is the residuals' density at 0
            hessian /= np.abs(predicted - self._targets).mean() + 1e-9
        return np.ascontiguousarray(gradient), np.ascontiguousarray(hessian)

    def _clip_to_constraints(self, direction: Array) -> None:
        """Limit each stump so that no step up to `_MAX_STEP` breaks monotonicity."""
        for j, sign in self._fold.monotonic_signs.items():
            cells = slice(self.layout.starts[j] + 1, self.layout.starts[j + 1])
            slack = sign * np.diff(self.tables[0, cells]) / _MAX_STEP
            excess = np.minimum(sign * np.diff(direction[0, cells]) + slack, 0)
            correction = np.append(0, -sign * excess.cumsum())
            hessian = self._histograms[1, 0, cells]
            direction[0, cells] += correction - correction @ hessian / (hessian.sum() + 1e-12)
