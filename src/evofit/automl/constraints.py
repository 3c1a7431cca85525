"""What `monotonic_constraints` and `additive` allow: learners, generated features and inputs.

A monotonic column reaches a learner only as itself, with its sign. Every later stage (target
transforms, temperatures, fold averages and the meta-learner's weights) is non-decreasing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from evofit.features.expressions import (
    Expression,
    get_input_indices,
    iterate_operations,
    iterate_subexpressions,
)
from evofit.learners import Learner
from evofit.objectives.losses import Objective
from evofit.preprocessing.base import TrainingRows, Transformer, compress_targets
from evofit.preprocessing.binning import MAX_EDGES, Binner, coarsen_edges, compute_bin_edges
from evofit.preprocessing.imputation import MedianImputer, MissingIndicator
from evofit.preprocessing.preprocessor import Preprocessor, fit_preprocessor
from evofit.preprocessing.selection import select_top_features
from evofit.space import Params
from evofit.tables.encoded import FeatureKind, FeatureSpec
from evofit.utils.arrays import Array

MAX_ADDITIVE_FEATURES = 12
_MAX_READABLE_NODES = 6  # (a / b) - 0.5 × c
_MAX_PAIRED_LEVELS = 32
_MAX_BINNING_ROWS = 50_000


@dataclass(frozen=True)
class Constraints:
    """`signs` has, by encoded feature, the direction of the value or of the second class."""

    signs: Mapping[int, int] = field(default_factory=dict)
    is_additive: bool = False

    def __bool__(self) -> bool:
        return bool(self.signs or self.is_additive)

    def allows_learner(self, learner: Learner, objective: Objective) -> bool:
        if self.is_additive:
            return learner.input_kind == "binned"
        return not self.signs or learner.supports_constraints(objective)

    def allows_expression(self, expression: Expression) -> bool:
        """No operator is monotonic for all inputs: even a sum can overflow to a missing value."""
        if not self.signs.keys().isdisjoint(get_input_indices(expression)):
            return False
        operations = list(iterate_operations(expression))
        if not (self.is_additive and operations):
            return True
        is_short = len(list(iterate_subexpressions(expression))) <= _MAX_READABLE_NODES
        # A group aggregate needs a lookup table that the reader would not see.
        return all(x.operator.evaluate for x in operations) and (is_short or len(operations) == 1)

    def allows_trend(self, input_indices: list[int | None]) -> bool:
        return not self.is_additive and self.signs.keys().isdisjoint(input_indices)

    def hide_monotonic_features(self, specs: list[FeatureSpec]) -> list[FeatureSpec]:
        return [
            spec._replace(kind=FeatureKind.UNUSED) if j in self.signs else spec
            for j, spec in enumerate(specs)
        ]


class ConstrainedInputs(NamedTuple):
    """`signs` is by column of `X`. For a binned learner, `feature_specs` describe those too."""

    preprocessor: Preprocessor
    X: Array
    numeric_count: int
    feature_specs: list[FeatureSpec]
    signs: dict[int, int]


def fit_monotonic_inputs(
    genes: Params, rows: TrainingRows, constraints: Constraints
) -> ConstrainedInputs:
    """Preprocess the other features as usual, and append the monotonic ones, only imputed."""
    specs = rows.feature_specs
    hidden = replace(rows, feature_specs=constraints.hide_monotonic_features(specs))
    preprocessor, X, numeric_count = fit_preprocessor(genes, hidden, needs_scaling=False)
    columns = np.array([j for j in constraints.signs if specs[j].kind != FeatureKind.UNUSED], int)
    signs = {X.shape[1] + i: constraints.signs[j] for i, j in enumerate(columns.tolist())}
    steps: list[Transformer] = [MedianImputer.fit(hidden, columns)]
    steps += [MissingIndicator.fit(hidden, columns)]
    steps = [step for step in steps if len(step.input_indices)]
    preprocessor.indicator_transformers += steps
    X = np.hstack([X, *(step.transform(rows.X) for step in steps)], dtype=np.float32)
    return ConstrainedInputs(preprocessor, X, numeric_count, specs, signs)


def fit_binned_inputs(
    genes: Params, rows: TrainingRows, constraints: Constraints
) -> ConstrainedInputs:
    """Bin each feature finely for its own term, and then coarsely for pairs."""
    specs, level_counts, sample = rows.feature_specs, rows.level_counts, rows.sample_rows
    is_constant = (rows.X[:1] == rows.X).all(axis=0)
    kept = np.flatnonzero([spec.kind != FeatureKind.UNUSED for spec in specs] & ~is_constant)
    if (count := genes.get("columns") or len(kept)) < len(kept):
        X, targets = rows.X[sample].take(kept, axis=1), compress_targets(rows.targets[sample], 8)
        kept = kept[select_top_features(X, level_counts[kept], targets, count)]
    columns, stride = kept.tolist(), 1 + len(rows.X) // _MAX_BINNING_ROWS
    pair_bin_count, fine, coarse = (
        int(np.clip(len(rows.X) ** 0.5, 8, 48)),
        [],
        [],
    )
    for j in columns:
        # Generated features are float32 whatever the table's dtype, and their edges must match.
        dtype = np.float32 if specs[j].kind == FeatureKind.GENERATED else rows.X.dtype
        values = rows.X[: 0 if level_counts[j] else None : stride, j].astype(dtype)
        fine.append(compute_bin_edges(values, MAX_EDGES + 1).astype(dtype))
        coarse.append(coarsen_edges(fine[-1], values, pair_bin_count))
    binner = Binner.from_edges(2 * columns, fine + coarse, 2 * level_counts[kept].tolist())
    bin_counts = binner.bin_counts
    is_unpaired = (level_counts[kept] > _MAX_PAIRED_LEVELS) | np.isin(kept, [*constraints.signs])
    bin_counts[len(kept) :][is_unpaired] = 0
    pairs = zip(2 * columns, bin_counts.tolist(), strict=True)
    binned_specs = [specs[j]._replace(level_count=count) for j, count in pairs]
    signs = {i: constraints.signs[j] for i, j in enumerate(columns) if j in constraints.signs}
    preprocessor = Preprocessor([binner], None, [])
    return ConstrainedInputs(preprocessor, binner.transform(rows.X), len(kept), binned_specs, signs)
