"""The initial portfolio: hyperparameters evaluated in order of priority, before any search.

The order follows a greedy selection by the stack's gain per second, on tables outside the
`HELD_OUT` of `benchmarks/automl/tables.py`. For time splits it was set with `temporal.py` there.
A learner's first config gives every hyperparameter; the others give what differs.
"""

from evofit.learners.base import FoldShape
from evofit.learners.base import PortfolioConfig as Config
from evofit.learners.cost_model import MAX_KERNEL_ROWS
from evofit.space import Params


def make_linear_portfolio(shape: FoldShape) -> list[Config]:
    default = {"penalty": 3.0, "knots": 0}
    first = Config(0.5, default, columns=128, trend="auto")
    if shape.trend_kinds:
        hinges = {"knots": 4}
        return [first, Config(2.2, hinges, trend="none"), Config(2.4, hinges, target="auto")]
    return [first, Config(4.4, {"knots": 4}, target="auto")]


def make_sparse_linear_portfolio(shape: FoldShape) -> list[Config]:
    default = {"penalty": 0.12 if shape.n_classes else 0.3, "key_penalty": 2.0, "focus": 0.5}
    return [Config(0.3, default), Config(4.2, {"focus": 0.0}, target="auto")]


def make_lightgbm_portfolio(shape: FoldShape) -> list[Config]:
    """The first config is also the feature search's reference model, so it must be fast."""
    small = shape.row_count < 3000
    leaves = 10 if small else 96 if shape.row_count > 100_000 else 31
    default = {"learning_rate": 0.1, "num_leaves": leaves, "min_data_in_leaf": 6 if small else 12}
    default |= {"feature_fraction": 0.5, "bagging_fraction": 0.85 if small else 1.0}
    default |= {"lambda_l2": 1.0, "extra_trees": False}
    slow = {"learning_rate": 0.04}
    randomized = {"extra_trees": True, "min_data_in_leaf": 3, "feature_fraction": 0.7}
    deep = {"num_leaves": min(2 * leaves, 128), "feature_fraction": 0.85}
    deep["lambda_l2"] = 1.0 if shape.n_classes else 0.1  # a pure leaf has almost no Hessian
    if shape.is_temporal:
        shallow, detrended = {"num_leaves": 6 if small else 12}, {"start": "mean", "trend": "auto"}
        return [
            Config(0, default, start="line"),
            Config(1.8, shallow if not shape.trend_kinds else {}, **detrended),
            Config(4.2, slow | shallow, start="mean", target="auto"),
            Config(4.6, slow | {"feature_fraction": 0.35}, target="auto", **detrended),
            Config(5, slow | shallow),
            Config(5.5, slow | deep, start="mean", trend="additive"),
            Config(7, slow | randomized, derived="rotated", **detrended),
            Config(9, slow, derived="neighbours", start="mean", categories="both"),
        ]
    is_continuous = shape.continuous_count > 1
    rotated = randomized | {"learning_rate": 0.07, "feature_fraction": 0.5 if small else 0.4}
    local = randomized | {"learning_rate": 0.1} if small else {"learning_rate": 0.06}
    local_start = "line" if small else "mean"
    deep_randomized = slow | randomized | {"num_leaves": min(3 * leaves, 128)}
    sampled = deep | {"learning_rate": 0.02, "feature_fraction": 0.6, "bagging_fraction": 0.8}
    return [
        Config(0, default, start="mean"),
        Config(2.4 if small or is_continuous else 3.4, rotated, derived="rotated"),
        Config(3.1 if is_continuous and not small else 10, local, derived="plane", target="auto"),
        Config(3.3 if is_continuous else 6, local, derived="neighbours", start=local_start),
        Config(6.5 if small else 4.2, slow | {"feature_fraction": 0.35}, target="auto"),
        # Deviance and pinball losses need more rounds than squared error; deep trees save some.
        Config(8.5 if small else 4.6 if shape.irls_iterations == 1 else 2.2, slow | deep),
        Config(7.5 if small else 5, slow | {"num_leaves": 6 if small else 12}, start="line"),
        Config(9.2, sampled, target="auto"),
        Config(11 if small else 6.2, deep_randomized, categories="onehot", target="auto"),
    ]


def make_xgboost_portfolio(shape: FoldShape) -> list[Config]:
    default = {"learning_rate": 0.04, "max_depth": 4 if shape.row_count < 3000 else 7}
    default |= {"min_child_weight": 0.5, "colsample_bynode": 0.4, "subsample": 0.85}
    return [Config(10, default | {"reg_lambda": 1.0}, categories="onehot")]


def make_catboost_portfolio(shape: FoldShape) -> list[Config]:
    default = {
        "learning_rate": 0.15 if shape.output_count > 1 else 0.08,
        "depth": 5 if shape.row_count < 3000 else 6 if shape.row_count < 10_000 else 7,
        "l2_leaf_reg": 3.0,
        "random_strength": 1.0,
        "rsm": min(1.0, max(0.2, 15 / (shape.numeric_count + 2 * shape.categorical_count))),
    }
    return [Config(10.8 if shape.output_count > 1 else 8, default), Config(7, target="auto")]


def make_forest_portfolio(shape: FoldShape, *, random_splits: bool) -> list[Config]:
    default = {"trees": 60, "min_samples_leaf": 1 if shape.n_classes else 2}
    if not random_splits:
        return [Config(14, default | {"max_features": 0.3})]
    rows, plain = shape.row_count, default | {"max_features": 0.6}
    if shape.output_count > 10:  # a booster needs trees for each class, and a forest does not
        priority = -1.0
    elif shape.is_temporal:
        priority = 2.5 if rows < 5000 else 4.8 if rows < 10_000 else 13.5
    else:
        priority = 1 if rows < 3000 else 3.8 if rows < 10_000 else 11.2
    if shape.is_temporal:
        first = Config(priority, plain, bred=False, trend="auto")
        return [first, Config(priority + 3.6, bred=True)]
    first = Config(priority, default | {"trees": 40, "max_features": 0.4}, derived="rotated")
    return [first, Config(priority + 4, plain, derived="none", bred=False)]


def make_kernel_portfolio(shape: FoldShape) -> list[Config]:
    """Generated features are selected for trees, and weak ones distort distances."""
    default = {"smoothness": 0.5, "bandwidth": 2.0, "ridge": 1.0, "metric": "diagonal"}
    default |= {"stretch": 0.35, "rounds": 3}
    smooth = {"smoothness": 1.5, "bandwidth": 0.7}
    smooth_full = smooth | {"metric": "full", "stretch": 0.25, "rounds": 3}
    if shape.is_temporal:
        first = 0.9 if shape.row_count < 2000 else 4.4
        return [
            Config(first, default, scaling="quantile", target="auto", bred=False, trend="auto"),
            Config(max(4, first + 2), smooth_full, scaling="robust"),
            Config(max(4.3, first + 2.3), bred=True, trend="none"),
            Config(12.5, smooth, scaling="robust", bred=True),
        ]
    if shape.row_count > MAX_KERNEL_ROWS:  # on a sample, it adds little
        return [Config(12, default, scaling="quantile", target="auto")]
    return [
        Config(2.1, default | {"rounds": 2}, derived="rotated", target="auto", bred=False),
        Config(2.8, {"metric": "full", "stretch": 0.3}, derived="none", scaling="standard"),
        Config(4.3, {"rounds": 3}, derived="none", scaling="quantile", bred=True),
        Config(6.2, smooth_full, derived="none"),
        Config(12.5, smooth, derived="none", bred=True),
    ]


def make_knn_portfolio(shape: FoldShape) -> list[Config]:
    return [Config(15, {"neighbours": 12, "by_distance": True})]


def make_mlp_portfolio(shape: FoldShape) -> list[Config]:
    small, large = shape.row_count < 1500, shape.row_count > 5000
    base: Params = {"width": 64, "depth": 3, "epochs": 30, "learning_rate": 8e-3, "decay": 0.1}
    base |= {"dropout": 0.1, "optimizer": "soap", "embed": True, "frequency": 15.0}
    smooth = base | {"embed": False, "epochs": 40, "decay": 0.3, "dropout": 0.2}
    adam = base | {"optimizer": "adam", "width": 64 if small else 128, "learning_rate": 5e-3}
    adam |= {"embed": False, "epochs": 100}
    longer = base | {"epochs": 100, "learning_rate": 1e-2, "frequency": 25.0}
    if not (small or large):
        longer = base | {"width": 128, "epochs": 50, "learning_rate": 4e-3}
    low_frequency = base | {"frequency": 3.0}
    if shape.is_temporal:
        return [
            Config(3, base, trend="auto"),
            *[Config(4, trend="none")] * bool(shape.trend_kinds),
            Config(3.5 if small else 12, smooth, target="auto"),
            Config(16 if large else 3.7, adam, target="auto"),
            Config(5.8, {"frequency": 10.0}, categories="both"),
            Config(8.6 if large else 6.3 if small else 5.2, longer, target="auto"),
            Config(9.5, low_frequency, scaling="quantile", trend="none"),
        ]
    quick = base | {"width": 40, "depth": 2, "epochs": 50 if large else 15, "learning_rate": 0.015}
    quick |= {"decay": 0.1 if large else 0.5, "frequency": 8.0 if large else 3.0}
    wide = base | {"optimizer": "adam", "width": 96, "depth": 2, "learning_rate": 0.01}
    wide |= {"epochs": 25 if large else 50, "dropout": 0.15, "frequency": 5.0}
    wide_smooth = wide | {"embed": False, "decay": 0.3}
    sharp = base | {"learning_rate": 0.015, "decay": 0.3, "dropout": 0.05, "frequency": 40.0}
    return [
        Config(2.6 if large else 2, quick, scaling="robust" if large else "quantile"),
        Config(4, wide, scaling="robust"),
        Config(13 if large else 5.5, wide_smooth, scaling="robust", derived="rotated"),
        Config(8.8 if large else 5.8, low_frequency, scaling="quantile", target="auto"),
        Config(4.8 if large else 6.8, sharp, scaling="robust", categories="both"),
        Config(12 if large else 8.2, smooth, scaling="robust", target="auto"),
        Config(6.4 if large else 9.5, longer, scaling="robust", target="auto"),
        *[Config(9, longer | {"width": 144, "learning_rate": 6e-3}, scaling="robust")] * large,
        Config(8 if large else 16, adam, scaling="robust", target="auto"),
    ]


def make_additive_portfolio(shape: FoldShape) -> list[Config]:
    """These were set on the tables of `benchmarks/constraints/additive.py`."""
    default = {"learning_rate": 0.4, "greediness": 2, "sparsity": 0.8, "l2": 10.0}
    default |= {"category_l2": 1.0, "pairs": 12, "pair_greediness": 2, "pair_weight": 0.7}
    return [
        Config(0.2, default),
        Config(4.5, {"greediness": 1, "sparsity": 1.6, "pairs": 4}, bred=False, target="auto"),
        Config(7.5, {"sparsity": 0.3, "l2": 3.0, "pairs": 20, "pair_greediness": 1}),
        Config(13, {"greediness": 0, "sparsity": 1.0, "l2": 40.0, "pairs": 0}),
        Config(14.5, {"greediness": 4, "sparsity": 1.2, "pairs": 20, "pair_greediness": 4}),
    ]
