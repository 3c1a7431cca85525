"""Random forests and extra trees, grown by scikit-learn."""

from typing import Any

import numpy as np

from evofit.learners import portfolio
from evofit.learners.base import Fold, FoldShape, Learner, PortfolioConfig, Predictor, State
from evofit.learners.cost_model import estimate_forest_tree_seconds
from evofit.learners.trees import packed
from evofit.objectives.losses import Objective, Pinball, Tweedie
from evofit.onnx_export import Tensor
from evofit.space import Float, Int, Params
from evofit.utils.arrays import Array

_MAX_LEAF_VALUES = 8000  # per tree; it bounds the model's size on large tables


class Forest(Learner):
    libraries = ("sklearn.tree",)
    min_row_fraction = 0.5

    def __init__(self, name: str, *, random_splits: bool) -> None:
        self.name, self._random_splits = name, random_splits
        self.is_default = random_splits  # a random forest adds little to extra trees

    def get_search_space(self, shape: FoldShape) -> dict[str, Any]:
        return {
            "trees": Int(10, 100, step=10),
            "max_features": Float(0.1, 1.0),
            "min_samples_leaf": Int(1, 20, log=True),
        }

    def get_portfolio(self, shape: FoldShape) -> list[PortfolioConfig]:
        return portfolio.make_forest_portfolio(shape, random_splits=self._random_splits)

    def estimate_min_seconds(self, params: Params, shape: FoldShape) -> float:
        tree_seconds = estimate_forest_tree_seconds(params, shape, self._random_splits)
        return float(min(params["trees"], 20) * tree_seconds)

    def supports_constraints(self, objective: Objective) -> bool:
        return not isinstance(objective, Pinball)  # quantiles replace the constrained leaf values

    def fit(self, params: Params, fold: Fold) -> State:
        from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

        (n, width), classes = fold.targets.shape, fold.shape.n_classes
        tree_seconds = estimate_forest_tree_seconds(params, fold.shape, self._random_splits)
        count = min(params["trees"], max(10, int(fold.planned_seconds / tree_seconds)))
        X, p = np.asfortranarray(fold.X), fold.weights / fold.weights.sum()
        objective, y = fold.objective, fold.y if classes else fold.targets
        min_leaf_size = max(params["min_samples_leaf"], n * width // (2 * _MAX_LEAF_VALUES))
        if isinstance(objective, Pinball):  # a leaf needs rows on both sides of its quantile
            tail = min(objective.quantile, 1 - objective.quantile)
            min_leaf_size = max(min_leaf_size, int(1.5 / tail))
        criterion = {"criterion": "poisson"} if isinstance(objective, Tweedie) and y.any() else {}
        # A classifier takes constraints only if it sees both classes.
        signs = fold.list_monotonic_signs() if fold.monotonic_signs and np.ptp(y) else None
        trees: list[packed.Tree] = []
        total = np.zeros((len(fold.X_valid), width))
        while len(trees) < count and not (trees and fold.is_past_deadline):
            weights = fold.weights if self._random_splits else fold.rng.multinomial(n, p)
            model = (DecisionTreeClassifier if classes else DecisionTreeRegressor)(
                splitter="random" if self._random_splits else "best",
                max_features=float(params["max_features"]),
                min_samples_leaf=min_leaf_size,
                monotonic_cst=signs,
                **criterion,
                random_state=fold.draw_seed(),
            ).fit(X, y, sample_weight=weights, check_input=False)
            tree = model.tree_
            value = np.zeros((tree.node_count, width), np.float32)
            columns = model.classes_ if classes else slice(None)
            value[:, columns] = tree.value.reshape(len(value), -1)
            if isinstance(objective, Pinball):
                _set_quantiles(value, tree.apply(fold.X), fold.y, weights, objective.quantile)
            children = tree.children_left, tree.children_right
            trees.append(packed.Tree(tree.feature, tree.threshold, *children, value))
            total += value[tree.apply(fold.X_valid)]
        # A pseudo-count of the prior keeps every probability or rate above 0.
        prior_votes = 0 if objective.link == "identity" else 0.3
        prior, tree_weight = prior_votes * fold.baseline, 1 / (len(trees) + prior_votes)
        fold.early_stopping.report_step(1, (total + prior) * tree_weight)
        state = packed.pack_trees(trees, prior * tree_weight, X.shape[1])
        state["value"] *= np.float32(tree_weight)
        return state

    def make_predictor(self, state: State) -> Predictor:
        return packed.make_tree_predictor(state)

    def export(self, state: State, X: Tensor) -> Tensor:
        return packed.export_trees(state, X)


def _set_quantiles(value: Array, leaves: Array, y: Array, weights: Array, quantile: float) -> None:
    """Replace each leaf's mean by the weighted quantile of its rows."""
    order = np.lexsort((y, leaves))
    mass = np.bincount(leaves, weights, len(value))
    cutoffs = mass.cumsum() - (1 - quantile) * mass
    ranks = weights[order].cumsum().searchsorted(cutoffs[mass > 0])
    value[mass > 0, 0] = y[order.take(ranks, mode="clip")]


RANDOM_FOREST = Forest("random_forest", random_splits=False)
EXTRA_TREES = Forest("extra_trees", random_splits=True)
