"""Optuna's tree-structured Parzen estimator, with its default settings."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evofit.optimizers.base import Algorithm, Optimizer
from evofit.space import GeneSpace
from evofit.utils.arrays import Array, make_rng
from evofit.utils.errors import EvofitError, import_extra

_PROPOSAL_STREAM = "tpe {}"


@dataclass(frozen=True)
class TPE(Algorithm):
    STORED_NAME = "TPE"

    def create_optimizer(self, genes: GeneSpace, seed: int) -> Optimizer:
        return _TPEOptimizer(genes, seed)


class _TPEOptimizer(Optimizer):
    def __init__(self, genes: GeneSpace, seed: int) -> None:
        super().__init__(genes, seed)
        self._optuna = optuna = import_extra("optuna", "optuna")
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study()
        optuna.logging.set_verbosity(verbosity)
        self._seen_keys: set[bytes] = set()
        self._attempt = 0  # proposals since the last new result
        self._distributions: dict[str, Any] = {
            str(j): optuna.distributions.CategoricalDistribution(range(int(genes.level_counts[j])))
            if j in genes.categorical_indices
            else optuna.distributions.FloatDistribution(genes.low, genes.high)
            for j in range(genes.size)
        }

    def _propose_genomes(self, count: int) -> Array:
        genomes = np.empty((count, self.genes.size))
        for genome in genomes:
            # The seed depends only on the history, so that a resumed run proposes the same.
            self._attempt += 1
            rng = make_rng(self.seed, _PROPOSAL_STREAM.format(self._attempt), len(self._seen_keys))
            self._study.sampler = self._optuna.samplers.TPESampler(seed=int(rng.integers(2**31)))
            trial = self._study.ask(self._distributions)
            genome[:] = [trial.params[name] for name in self._distributions]
            self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
        indices = self.genes.categorical_indices
        genomes[:, indices] = (genomes[:, indices] + 0.5) / self.genes.level_counts[indices]
        return genomes

    def _record_outcomes(self, ids: Array, genomes: Array, outcomes: Array) -> None:
        if outcomes.shape[1] > 2:
            raise EvofitError('optimizer="tpe" takes one objective. Use "auto" for several.')
        keys, counts = self.genes.make_keys(genomes), self.genes.level_counts
        for key, genome, (penalty, loss) in zip(keys, genomes, outcomes.tolist(), strict=True):
            if key in self._seen_keys:
                continue
            self._seen_keys.add(key)
            self._attempt = 0
            params = {str(j): float(value) for j, value in enumerate(genome)}
            for j in self.genes.categorical_indices:
                params[str(j)] = int(min(genome[j] * counts[j], counts[j] - 1))
            trial = self._optuna.trial.create_trial(
                params=params, distributions=self._distributions, value=np.inf if penalty else loss
            )
            self._study.add_trial(trial)
