"""Estimated seconds on one core for one fold. Infinity means that the fold must be subsampled.

The coefficients were set with the portfolio, in `benchmarks/automl/run.py`, and
`benchmarks/automl/cost_model.py` compares them with measured times. They depend on no clock, so
that a fit with `max_trials` is reproducible on any machine.
"""

import math

from evofit.learners.base import FoldShape
from evofit.space import Params

MAX_HINGES = 400
MAX_KERNEL_ROWS, MAX_KERNEL_METRIC_ROWS, MAX_KERNEL_SOLVES = 6000, 1500, 4
MAX_EMBEDDED_FEATURES = 100
SPARSE_SOLVER_ITERATIONS = 40


def estimate_linear_seconds(params: Params, shape: FoldShape) -> float:
    hinge_count = min(params["knots"] * shape.numeric_count, MAX_HINGES)
    width, iterations = shape.estimate_feature_count(params) + hinge_count, shape.irls_iterations
    if shape.row_count * width > 2e7:  # it holds several copies, and gains nothing from more rows
        return math.inf
    passes = 60 * (1 + shape.output_count / 4) if shape.n_classes else 4 * iterations
    per_row = width * (6e-10 * passes + 3e-11 * width * iterations) + 2e-8 * passes
    return float(shape.row_count * per_row + 2e-10 * width**3)


def estimate_sparse_linear_seconds(params: Params, shape: FoldShape) -> float:
    if shape.ngram_count * shape.output_count > 1e7:
        return math.inf
    entries = shape.text_entries_per_row + 5 * shape.numeric_count
    per_row = 1e-8 * (shape.categorical_count + 3) + 1e-9 * entries
    return SPARSE_SOLVER_ITERATIONS * shape.output_count * shape.row_count * per_row


def estimate_lightgbm_round_seconds(params: Params, shape: FoldShape) -> float:
    width = shape.estimate_feature_count(params) * params["feature_fraction"]
    per_row = 2e-8 + (5e-9 + 4e-10 * width) * math.log2(params["num_leaves"])
    per_tree = 3e-5 + shape.row_count * per_row + params["num_leaves"] * (5e-6 + 1.5e-6 * width)
    return float(shape.output_count * per_tree)


def estimate_xgboost_round_seconds(params: Params, shape: FoldShape) -> float:
    width, depth = shape.estimate_feature_count(params), params["max_depth"]
    node_count = min(2**depth, shape.row_count / 20, 150)
    per_row = 2.5e-8 + (3e-9 + 2.5e-10 * width) * depth
    per_tree = 1e-4 + shape.row_count * per_row + node_count * (3e-6 + 5e-7 * width)
    return float(shape.output_count * per_tree)


def estimate_catboost_round_seconds(params: Params, shape: FoldShape) -> float:
    width, depth = shape.estimate_feature_count(params) * params["rsm"], params["depth"]
    per_row = (5e-8 if shape.n_classes else 2e-8) + (4e-9 + 4e-10 * width) * depth
    per_leaf = width * (6e-7 if shape.row_count < 3000 else 1.5e-6)
    per_output = 1.5 * shape.row_count * per_row + 2**depth * per_leaf
    return float(3e-4 + shape.output_count * per_output)


def estimate_forest_tree_seconds(params: Params, shape: FoldShape, random_splits: bool) -> float:
    per_feature = 1.5e-8 if random_splits else 4e-8
    per_visit = 4e-8 + per_feature * shape.estimate_feature_count(params) * params["max_features"]
    return float(1e-3 + shape.row_count * math.log2(shape.row_count + 1) * per_visit)


def estimate_kernel_seconds(params: Params, shape: FoldShape) -> float:
    per_pair = 5e-9 + 5e-11 * shape.estimate_feature_count(params)
    metric_solve, full_solve = (
        n * (n + shape.validation_row_count) * per_pair + 7e-12 * n**3
        for n in (min(shape.row_count, MAX_KERNEL_METRIC_ROWS), shape.row_count)
    )
    metric_learning = params["rounds"] * (0.02 + 2 * metric_solve)
    solving = min(shape.irls_iterations, MAX_KERNEL_SOLVES) * full_solve
    return math.inf if shape.row_count > MAX_KERNEL_ROWS else float(solving + metric_learning)


def estimate_knn_seconds(params: Params, shape: FoldShape) -> float:
    if shape.row_count > 10_000:  # prediction time grows with the stored rows
        return math.inf
    pair_count = shape.row_count * shape.validation_row_count
    return pair_count * (6e-9 + 5e-11 * shape.estimate_feature_count(params))


def get_mlp_batch_size(row_count: int) -> int:
    return 64 << sum(row_count >= limit for limit in (1500, 8000, 200_000))


def estimate_mlp_epoch_seconds(params: Params, shape: FoldShape) -> float:
    embedded = min(shape.numeric_count, MAX_EMBEDDED_FEATURES) if params["embed"] else 0
    width, depth, uses_soap = params["width"], params["depth"], params.get("optimizer") == "soap"
    input_count = shape.estimate_feature_count(params) + 4 * embedded
    weight_count = width * (input_count + width * (depth - 1) + shape.output_count)
    per_step = 1e-4 + 4e-5 * depth + (2e-9 + 1.5e-10 * width * uses_soap) * weight_count
    per_row = 1e-10 * weight_count + 2e-9 * width * depth + 6e-8 * embedded
    return float(shape.row_count * (per_row + per_step / get_mlp_batch_size(shape.row_count)))


def estimate_mlp_seconds(params: Params, shape: FoldShape) -> float:
    epochs = min(params["epochs"], max(3, 150_000 / (shape.row_count + 5000)))
    return float(epochs * estimate_mlp_epoch_seconds(params, shape))


def estimate_additive_round_seconds(params: Params, shape: FoldShape) -> float:
    width = min(shape.numeric_count + shape.categorical_count, params.get("prep.columns", math.inf))
    pair_count = min(params["pairs"], width * (width - 1) / 2)
    per_row = 2e-8 + 2e-9 * (width + pair_count)
    per_output = shape.row_count * per_row + 1e-6 * width + 6e-6 * pair_count
    return float(1e-4 + shape.output_count * per_output)
