"""An ablation of feature search: random expressions, tested only by the reference model."""

import math
import time

from evofit.automl.feature_search.result import FeatureSearchResult
from evofit.automl.feature_search.search import FeatureSearch, FeatureSearchJob
from evofit.utils.arrays import make_rng


class RandomFeatureSearchJob(FeatureSearchJob):
    def run(self, dataset):
        started, rng = time.monotonic(), make_rng(dataset.plan.seed, "random features", self.number)
        spaces = FeatureSearch(self, dataset, math.inf).spaces
        drawn = [
            x.decode_genome(x.sample_genomes(rng, 1)[0].tolist())
            for x in spaces * 2 * self.max_features
        ]
        new = [
            expression
            for expression in dict.fromkeys(drawn)
            if expression and expression not in self.existing_features
        ]
        features = dict.fromkeys(new[: self.max_features], 0.0)
        return FeatureSearchResult(features, [], len(drawn), time.monotonic() - started)
