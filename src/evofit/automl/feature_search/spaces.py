"""Genomes of features. Each gene selects an operator, a number or a key, so that schemata such as
"price divided by anything" or "store with any other key" can take over a population.

Each space has its own population, since its genes have their own meaning.
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from evofit.automl.feature_search.operands import Operands
from evofit.features.expressions import Expression, Operation
from evofit.features.group_aggregates import GroupAggregator
from evofit.space.weighted import WeightedGeneSpace
from evofit.utils.arrays import Array, Rng

_SYMBOLS, _SYMBOL_WEIGHTS = ("-", "/", "*", "+"), np.array([3.0, 3, 2, 1])
_SCALE_RATIOS, _SCALE_RATIO_WEIGHTS = (0, 1, 0.5, 2), np.array([4.0, 2, 1, 1])
_CORRELATED_COUNT = 4  # the most correlated numbers, whose difference or ratio is tried first


class ExpressionSpace(WeightedGeneSpace, ABC):
    def __init__(
        self, operands: Operands, aggregator: GroupAggregator, weights: list[Array]
    ) -> None:
        super().__init__(weights)
        self._numbers, self._keys, self._aggregator = operands.numbers, operands.keys, aggregator

    def sample_initial_population(self, rng: Rng, count: int) -> Array:
        return self.sample_genomes(rng, count)

    @abstractmethod
    def decode_genome(self, genome: list[int]) -> Expression | None:
        """Return None for a degenerate genome, such as a column minus itself."""

    def _decode_grouping(self, genes: list[int]) -> Operation | None:
        keys = [self._keys[i] for i in sorted(set(genes)) if i < len(self._keys)]
        return Operation("by", *keys) if keys and self._aggregator.can_combine_keys(keys) else None


def _make_optional(weights: Array, absent_probability: float) -> Array:
    """Append a value that means absent."""
    return np.append(weights / weights.sum() * (1 - absent_probability), absent_probability)


class ArithmeticSpace(ExpressionSpace):
    """(a ∘ b) ∘ (c ∘ d), where c and d may be absent.

    The last gene is the ratio of the scales of a sum's terms, or 0 to keep their own units.
    """

    def __init__(self, operands: Operands, aggregator: GroupAggregator, weights: Array) -> None:
        numbers = [weights] * 2 + [_make_optional(weights, 0.6)] * 2
        super().__init__(
            operands, aggregator, [*[_SYMBOL_WEIGHTS] * 3, *numbers, _SCALE_RATIO_WEIGHTS]
        )
        sample = np.array([aggregator(x)[:: 1 + len(aggregator.X) // 500] for x in self._numbers])
        self._scales = np.diff(np.nanquantile(sample, [0.1, 0.9], axis=1), axis=0)[0].tolist()
        ranks = sample.argsort(axis=1, kind="stable").argsort(axis=1)
        correlations = np.abs(np.corrcoef(ranks)) - np.eye(len(ranks))
        self._correlated = (-correlations).argsort(axis=1, kind="stable")[:, :_CORRELATED_COUNT]

    def sample_initial_population(self, rng: Rng, count: int) -> Array:
        """Half are differences or ratios of correlated numbers, which trees learn slowly."""
        genomes = self.sample_genomes(rng, count)
        pairs = genomes[: count // 2]
        pairs[:, 0], pairs[:, 5] = rng.integers(2, size=len(pairs)), len(self._numbers)
        ranks = rng.integers(self._correlated.shape[1], size=len(pairs))
        pairs[:, 4] = self._correlated[pairs[:, 3], ranks]
        return genomes

    def decode_genome(self, genome: list[int]) -> Expression | None:
        first, outer, second, a, b, c, d, ratio_index = genome
        absent, ratio = len(self._numbers), _SCALE_RATIOS[ratio_index]
        if a == b:
            return None
        if c == absent:  # the other order would differ only in sign or scale
            return self._combine_pair(first, min(a, b), max(a, b), ratio)
        left = self._combine_pair(first, a, b, ratio)
        if d not in (absent, c):
            return Operation(_SYMBOLS[outer], left, self._combine_pair(second, c, d, ratio))
        is_sum = _SYMBOLS[first] in "+-" and _SYMBOLS[outer] in "+-"
        return Operation(_SYMBOLS[outer], left, self._match_scale(a, c, ratio * is_sum))

    def _combine_pair(self, symbol_index: int, a: int, b: int, ratio: float) -> Operation:
        symbol = _SYMBOLS[symbol_index]
        if symbol in "*+" and not ratio:
            a, b = sorted((a, b))
        return Operation(
            symbol, self._numbers[a], self._match_scale(a, b, ratio * (symbol in "+-"))
        )

    def _match_scale(self, a: int, b: int, ratio: float) -> Expression:
        """Return number b at `ratio` times the scale of number a, or unchanged if `ratio` is 0."""
        factor = ratio * self._scales[a] / (self._scales[b] or math.inf)
        if not 0 < factor < math.inf:
            return self._numbers[b]
        return Operation("scaled", self._numbers[b], float(f"{factor:.2g}"))


class TargetMeanSpace(ExpressionSpace):
    """The mean of one output of the target, grouped by up to six keys."""

    def __init__(
        self, operands: Operands, aggregator: GroupAggregator, weights: Array, outputs: list[int]
    ) -> None:
        keys = [_make_optional(weights, absent) for absent in (0, 0.1, 0.5, 0.75, 0.85, 0.9)]
        super().__init__(operands, aggregator, [np.ones(len(outputs)), *keys])
        self._outputs = outputs

    def decode_genome(self, genome: list[int]) -> Expression | None:
        grouping = self._decode_grouping(genome[1:])
        return grouping and Operation("target", grouping, self._outputs[genome[0]])


class GroupAggregateSpace(ExpressionSpace):
    """A count, or a number relative to its mean or std, grouped by up to three keys.

    Distinct counts cannot be cross-fitted in time or by group, so they need exchangeable rows.
    """

    def __init__(
        self,
        operands: Operands,
        aggregator: GroupAggregator,
        number_weights: Array,
        key_weights: Array,
        is_exchangeable: bool,
    ) -> None:
        forms = np.array([3.0, 1.5, 1.5 * is_exchangeable, 2, 2, 1, 1, 0.5])
        forms[3:] *= bool(len(number_weights))
        numbers = number_weights if len(number_weights) else key_weights
        keys = [_make_optional(key_weights, absent) for absent in (0, 0.5, 0.8)]
        super().__init__(operands, aggregator, [forms, numbers, key_weights, *keys])

    def decode_genome(self, genome: list[int]) -> Expression | None:
        form, number, extra_key = genome[:3]
        grouping, finer = self._decode_grouping(genome[3:]), self._decode_grouping(genome[2:])
        if grouping is None or form == 0:
            return grouping and Operation("count", grouping)
        if form <= 2:
            if finer is None or finer == grouping:
                return None
            fraction = Operation("/", Operation("count", finer), Operation("count", grouping))
            return fraction if form == 1 else Operation("distinct", self._keys[extra_key], grouping)
        if (value := self._numbers[number]) in grouping.operands:
            return None
        mean, std = Operation("mean", value, grouping), Operation("spread", value, grouping)
        deviation = Operation("-", value, mean)
        ratio, z_score = Operation("/", value, mean), Operation("/", deviation, std)
        return (mean, deviation, ratio, z_score, std)[form - 3]
