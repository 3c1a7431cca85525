"""A neural network for tables, after RealMLP (Holzmüller et al., 2024), with no PyTorch."""

import math
import time
from typing import Any

import numpy as np

from evofit.learners import cost_model, portfolio
from evofit.learners.base import Fold, FoldShape, Learner, Predictor, State
from evofit.objectives.links import INVERSE_LINKS, export_inverse_link
from evofit.onnx_export import Tensor
from evofit.space import Choice, Float, Int, Params
from evofit.utils.arrays import Array
from evofit.utils.serialization import check_arrays

_EVALUATION_COUNT = 25
_LABEL_SMOOTHING = 0.005
_AVERAGING_PERIOD = 4  # steps
_AVERAGING_WINDOW = 0.4  # of the steps so far, at the highest learning rate


class MLP(Learner):
    name = "mlp"
    startup_seconds = 1.0
    needs_scaling = True
    get_portfolio = staticmethod(portfolio.make_mlp_portfolio)
    estimate_min_seconds = staticmethod(cost_model.estimate_mlp_seconds)

    def import_libraries(self) -> None:
        from evofit.learners.neural._network import compile_training

        compile_training()

    def get_search_space(self, shape: FoldShape) -> dict[str, Any]:
        return {
            "width": Int(16, 256, log=True),
            "depth": Int(1, 4),
            "epochs": Int(10, 300, log=True),
            "learning_rate": Float(1e-3, 3e-2, log=True),
            "decay": Float(1e-3, 1.0, log=True),
            "dropout": Float(0.0, 0.4),
            "optimizer": Choice(["soap", "adam"]),
            "embed": Choice([False, True]),
            "frequency": Float(0.5, 60, log=True, when={"embed": True}),
        }

    def fit(self, params: Params, fold: Fold) -> State:
        from evofit.learners.neural._network import Network, Trainer

        n, classes = len(fold.X), fold.shape.n_classes
        can_embed = params["embed"] and fold.numeric_count <= cost_model.MAX_EMBEDDED_FEATURES
        embedded = fold.numeric_count if can_embed else 0
        sizes = [fold.X.shape[1], *[params["width"]] * params["depth"], fold.targets.shape[1]]
        network = Network(sizes, embedded)
        baseline = fold.baseline.astype(np.float32)
        output_bias = fold.objective.apply_link(baseline)
        network.initialize(fold.rng, params.get("frequency", 0), output_bias)
        batch_size = min(n, cost_model.get_mlp_batch_size(n))
        decay, dropout, soap = params["decay"], params["dropout"], params.get("optimizer") == "soap"
        trainer = Trainer(network, fold.objective, batch_size, decay, dropout, fold.rng, soap=soap)
        epoch_seconds = cost_model.estimate_mlp_epoch_seconds(params, fold.shape)
        epochs = min(params["epochs"], fold.planned_seconds / epoch_seconds)
        steps = max(100, int(epochs * n / batch_size))
        targets, weights = fold.targets.astype(np.float32), fold.weights.astype(np.float32)
        if classes:  # on separable rows the logits would otherwise diverge
            targets += _LABEL_SMOOTHING * (baseline - targets)
        average = network.weights.copy()
        state: State = {"sizes": sizes, "embedded": embedded, "weights": average}
        state["link"] = fold.objective.link
        best, order, evaluations = average, np.empty(0, np.intp), 0
        stride = 1 if epochs > _EVALUATION_COUNT / 2 else 3  # or validation would dominate the time
        started, step, progress = time.monotonic(), 0, 0.0
        while progress < 1 and not fold.early_stopping.should_stop:
            if len(order) < batch_size:
                order = fold.rng.permutation(n)
            rows, order, step = order[:batch_size], order[batch_size:], step + 1
            # On a slow machine, elapsed time drives the schedule so that it still completes.
            time_progress = (time.monotonic() - started) / max(fold.deadline - started, 1e-3)
            progress = min(1.0, max(step / steps, time_progress))
            schedule = min(progress / 0.08, (1 + math.cos(math.pi * progress)) / 2)
            rate = params["learning_rate"] * schedule
            trainer.train_batch(fold.X[rows], targets[rows], weights[rows], rate)
            if step % _AVERAGING_PERIOD == 0 or progress == 1:
                # A moving average removes the noise of a high rate, so an early stop loses little.
                window = _AVERAGING_WINDOW * schedule * step / _AVERAGING_PERIOD
                average += (network.weights - average) / max(window, 1)
            if progress * _EVALUATION_COUNT >= min(evaluations + stride, _EVALUATION_COUNT):
                evaluations = int(progress * _EVALUATION_COUNT)
                predicted = self.make_predictor(state)(fold.X_valid)
                if fold.early_stopping.report_step(evaluations, predicted, max_stalled_steps=12):
                    best = average.copy()
        return state | {"weights": best}

    def make_predictor(self, state: State) -> Predictor:
        from evofit.learners.neural._network import Network

        check_arrays(state, weights="float32 count")
        network = Network(state["sizes"], state["embedded"], state["weights"])

        def predict(X: Array) -> Array:
            scores = np.vstack([network.forward(X[i : i + 512]) for i in range(0, len(X), 512)])
            return INVERSE_LINKS[state["link"]](scores)

        return predict

    def export(self, state: State, X: Tensor) -> Tensor:
        from evofit.learners.neural._network import Network

        scores = Network(state["sizes"], state["embedded"], state["weights"]).export(X)
        return export_inverse_link(state["link"], scores, state["sizes"][-1])


LEARNER = MLP()
