"""A user's scikit-learn estimator as a learner."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from evofit.learners.base import Fold, FoldShape, Learner, PortfolioConfig, Predictor, State
from evofit.objectives.losses import Objective, Regression
from evofit.space import Params, Space, describe_value
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError, import_extra

_CONTAINERS = ("collections.OrderedDict", "collections.defaultdict", "numpy.dtype", "sklearn.*")


class CustomLearner(Learner):
    """Your own scikit-learn estimator, to join the built-in learners.

    A model that uses one is saved through skops, which stores no pickle; see `evofit.load`.

    Args:
        estimator: a regressor, a classifier or a pipeline. It is cloned for every fit.
        space: ranges of its hyperparameters to search.
        name: as shown in the leaderboard; by default its class name.
        frame: pass the original columns as a DataFrame, and the target in its original units.
            Otherwise it receives scaled, finite numbers.

    Example:
        >>> import evofit as ef
        >>> from sklearn.svm import SVC
        >>> svm = ef.CustomLearner(SVC(), {"C": ef.Float(0.1, 100, log=True)})
        >>> model = ef.AutoClassifier(learners=["lightgbm", svm])
    """

    needs_scaling = True
    min_row_fraction = 1.0

    def __init__(
        self,
        estimator: Any,
        space: Mapping[str, Any] | None = None,
        name: str | None = None,
        *,
        frame: bool = False,
    ) -> None:
        self.estimator, self.genes = estimator, dict(space or {})
        self.name = name or type(estimator).__name__
        self.input_kind = "frame" if frame else "matrix"
        if self.genes:
            Space(self.genes)
        if unknown := self.genes.keys() - estimator.get_params().keys():
            raise EvofitError(f"In space: {self.name} has no parameter {min(unknown)!r}.")

    def __repr__(self) -> str:
        frame = ", frame=True" if self.input_kind == "frame" else ""
        return f"CustomLearner({describe_value(self.estimator)}, name={self.name!r}{frame})"

    def get_trusted_types(self) -> list[str]:
        """Return the types that skops may load: passing an estimator trusts its packages."""
        components = [self.estimator, *self.estimator.get_params().values()]
        modules = {type(x).__module__ for x in components if hasattr(x, "get_params")}
        packages = sorted({module.partition(".")[0] + ".*" for module in modules})
        skops = import_extra("skops.io", "custom")
        own_types = skops.get_untrusted_types(data=skops.dumps(self.estimator))
        return [*packages, *_CONTAINERS, *own_types]

    def get_search_space(self, shape: FoldShape) -> dict[str, Any]:
        return self.genes

    def get_portfolio(self, shape: FoldShape) -> list[PortfolioConfig]:
        """Return the estimator's own hyperparameters, where the space allows them."""
        defaults = self.estimator.get_params()
        return [PortfolioConfig(2.5, {name: defaults[name] for name in self.genes})]

    def estimate_min_seconds(self, params: Params, shape: FoldShape) -> float:
        return 0.0

    def fit(self, params: Params, fold: Fold) -> State:
        from sklearn.base import clone

        model = clone(self.estimator)
        model.set_params(**clone({n: params[n] for n in self.genes if n in params}, safe=False))
        unset = [name for name, value in model.get_params().items() if value is None]
        seed_names = [name for name in unset if name.endswith("random_state")]
        model.set_params(**dict.fromkeys(seed_names, fold.draw_seed()))
        y, objective = fold.y, fold.objective
        state = {"estimator": model, "classes": objective.n_classes, "units": None}
        if self.input_kind == "frame" and isinstance(objective, Regression):
            y, state["units"] = objective.decode(y), objective.to_data()
        weights = fold.sample_weights
        kwargs = {self._get_weight_parameter(model): weights} if np.ptp(weights) > 0 else {}
        model.fit(fold.X, y, **kwargs)
        return self.report_final_state(state, fold)

    def _get_weight_parameter(self, model: Any) -> str:
        from sklearn.utils.validation import has_fit_parameter

        if hasattr(model, "steps"):
            name, last = model.steps[-1]
            return f"{name}__{self._get_weight_parameter(last)}"
        if not has_fit_parameter(model, "sample_weight"):
            raise EvofitError(f"{self.name} takes no sample_weight.")
        return "sample_weight"

    def make_predictor(self, state: State) -> Predictor:
        model, classes = state["estimator"], state["classes"]

        def predict(X: Any) -> Array:
            if state["units"]:
                objective = Objective.from_data(state["units"])
                assert isinstance(objective, Regression)
                values = np.maximum(np.reshape(model.predict(X), (-1, 1)), objective.lower_bound)
                return objective.encode(values)
            if not classes:
                return np.reshape(model.predict(X), (-1, 1))
            if not hasattr(model, "predict_proba"):
                return np.asarray(np.eye(classes)[model.predict(X)] * 0.9 + 0.1 / classes)
            probabilities = np.zeros((len(X), classes))
            probabilities[:, model.classes_] = model.predict_proba(X)
            return probabilities

        return predict


def serialize_estimators(models: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the fold models as plain data, with each user's estimator as skops bytes."""
    return [
        _convert_estimator(model, lambda skops, e: np.frombuffer(skops.dumps(e), np.uint8))
        for model in models
    ]


def deserialize_estimators(
    models: list[dict[str, Any]], trusted: Sequence[str]
) -> list[dict[str, Any]]:
    """Invert `serialize_estimators`. `trusted` has patterns of the extra types to allow."""

    def load_estimator(skops: Any, data: Array) -> Any:
        required_types = skops.get_untrusted_types(data=data.tobytes())
        if untrusted := [n for n in required_types if not any(fnmatchcase(n, p) for p in trusted)]:
            raise EvofitError(
                f"The model holds estimators of the types {untrusted}, and loading them could run "
                f"their code. If you trust the file, use evofit.load(path, trusted={untrusted})."
            )
        try:
            return skops.loads(data.tobytes(), trusted=required_types)
        except (AttributeError, ImportError) as error:
            raise EvofitError(
                f"A custom learner cannot be rebuilt: {error}. Define its classes and functions "
                "by name, at the top level of a module that can be imported."
            ) from error

    return [_convert_estimator(model, load_estimator) for model in models]


def _convert_estimator(model: dict[str, Any], convert: Callable[..., Any]) -> dict[str, Any]:
    if "estimator" not in model["learner"]:
        return model
    skops = import_extra("skops.io", "custom")
    estimator = convert(skops, model["learner"]["estimator"])
    return model | {"learner": model["learner"] | {"estimator": estimator}}
