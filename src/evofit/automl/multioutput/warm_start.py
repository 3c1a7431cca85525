"""Order a target's first trials by what helped the targets before it."""

from collections import defaultdict

import numpy as np

from evofit.automl.context import FitContext
from evofit.automl.genome import CandidateConfig, GeneBlock, find_nearest_config, list_portfolio
from evofit.features.expressions import Expression
from evofit.learners.base import PREPROCESSING_PREFIX, FoldShape, Learner

_PRIOR_WEIGHT = 0.05  # the expected blend weight of an untried configuration
_SHARED_PRIOR_WEIGHT = 0.01  # and of one that has been fitted to all targets at once
_MAX_SUGGESTED_FEATURES = 24  # each is evaluated again in every epoch of a round


class WarmStartHistory:
    """Each configuration's blend weights over earlier targets, and their generated features."""

    def __init__(self, shared_configs: list[CandidateConfig]) -> None:
        self._shared_keys = set(map(_compute_learner_key, shared_configs))
        self._configs: dict[str, CandidateConfig] = {}
        self._weights: defaultdict[str, list[float]] = defaultdict(list)
        self._gains: defaultdict[Expression, float] = defaultdict(float)

    def record_fit(self, context: FitContext) -> None:
        weights: defaultdict[str, float] = defaultdict(float)
        for key, candidate in context.cache.candidates.items():
            if candidate.reproducible and candidate.state in ("complete", "dropped"):
                config = CandidateConfig(candidate.config.learner, candidate.config.params)
                self._configs[config.key] = config
                weights[config.key] += context.cache.blend_weights.get(key, 0.0)
        for key, weight in weights.items():
            self._weights[key].append(weight)
        for record in context.feature_search.rounds:
            for feature, gain in zip(record.features, record.gains, strict=True):
                self._gains[feature] += gain

    def suggest_features(self) -> tuple[Expression, ...]:
        ranked = sorted(self._gains, key=self._gains.__getitem__)[::-1]
        return tuple(ranked[:_MAX_SUGGESTED_FEATURES])

    def rank_portfolio(
        self,
        max_count: int | None,
        learners: dict[str, Learner],
        blocks: dict[str, GeneBlock],
        shape: FoldShape,
    ) -> list[CandidateConfig]:
        """Return the portfolio and the configurations that helped, by expected blend weight."""
        if max_count == 0:
            return []
        portfolio = {config.key: config for config in list_portfolio(learners, blocks, shape)}
        reference = next((x for x in portfolio.values() if x.learner == "lightgbm"), None)
        proven = (x for x in self._configs.values() if self._estimate_weight(x) > _PRIOR_WEIGHT)
        configs = portfolio | {config.key: config for config in proven if config.learner in blocks}
        # The feature search and the test of the time index both wait for the reference model.
        needs_reference = bool(self._gains) or shape.is_temporal

        def compute_priority(config: CandidateConfig) -> tuple[bool, float]:
            return needs_reference and config == reference, self._estimate_weight(config)

        return [
            x if x.key in portfolio else find_nearest_config(x.learner, blocks[x.learner], x.params)
            for x in sorted(configs.values(), key=compute_priority, reverse=True)[:max_count]
        ]

    def _estimate_weight(self, config: CandidateConfig) -> float:
        is_shared = _compute_learner_key(config) in self._shared_keys
        prior = _SHARED_PRIOR_WEIGHT if is_shared else _PRIOR_WEIGHT
        return float(np.mean([prior, *self._weights.get(config.key, ())]))


def _compute_learner_key(config: CandidateConfig) -> str:
    """Return the key without the preprocessing genes, which differ between targets."""
    params = {k: v for k, v in config.params.items() if not k.startswith(PREPROCESSING_PREFIX)}
    return CandidateConfig(config.learner, params).key
