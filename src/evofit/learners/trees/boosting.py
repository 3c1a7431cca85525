"""The base class of the boosters, which derives the learning rate from the time limit."""

from abc import abstractmethod

from evofit.learners.base import Fold, FoldShape, Learner, Predictor, State
from evofit.learners.trees import packed
from evofit.objectives.links import INVERSE_LINKS, export_inverse_link
from evofit.onnx_export import Tensor
from evofit.space import Params

EVALUATION_PERIOD = 10
_MAX_RATE, _MIN_ROUNDS = 0.25, 40


def _estimate_total_rate(shape: FoldShape) -> float:
    """Return the learning rate times the rounds at which a booster typically converges."""
    return float(0.5 * shape.row_count**0.42)


class Booster(Learner):
    is_piecewise_constant = True
    stopping_tolerance = 0.7  # too many trees do far less harm than too few

    @abstractmethod
    def estimate_round_seconds(self, params: Params, shape: FoldShape) -> float: ...

    def estimate_min_seconds(self, params: Params, shape: FoldShape) -> float:
        binning_seconds = 6e-8 * shape.row_count * shape.estimate_feature_count(params)
        rounds = min(max(_estimate_total_rate(shape) / _MAX_RATE, _MIN_ROUNDS), 2.5 * _MIN_ROUNDS)
        return rounds * self.estimate_round_seconds(params, shape) + binning_seconds

    def compute_schedule(self, params: Params, fold: Fold) -> tuple[float, int, int]:
        """Return the learning rate, the maximum rounds and the early stopping rounds.

        A low rate that does not converge is worse than a high one that does, so the rate is raised
        until the expected number of rounds fits in `fold.planned_seconds`.
        """
        affordable_rounds = fold.planned_seconds / self.estimate_round_seconds(params, fold.shape)
        required_rate = _estimate_total_rate(fold.shape) / affordable_rounds
        rate = min(max(params["learning_rate"], required_rate), _MAX_RATE)
        rounds = int(min(max(1.5 * affordable_rounds, 50), 150 / rate))
        return rate, rounds // EVALUATION_PERIOD * EVALUATION_PERIOD, int(20 + 2 / rate)

    def make_predictor(self, state: State) -> Predictor:
        compute_sums = packed.make_tree_predictor(state["trees"])
        return lambda X: INVERSE_LINKS[state["link"]](compute_sums(X))

    def export(self, state: State, X: Tensor) -> Tensor:
        sums = packed.export_trees(state["trees"], X)
        return export_inverse_link(state["link"], sums, len(state["trees"]["base"]))
