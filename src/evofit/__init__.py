"""Evolutionary machine learning: AutoML for tables, hyperparameter search and autoencoders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evofit.autoencoder.estimator import Autoencoder as Autoencoder
    from evofit.estimators.automl import AutoClassifier as AutoClassifier
    from evofit.estimators.automl import AutoRegressor as AutoRegressor
    from evofit.forecasting.estimator import Forecaster as Forecaster
    from evofit.integrations.search_cv import SearchCV as SearchCV
    from evofit.learners.custom import CustomLearner as CustomLearner
    from evofit.loading import load as load
    from evofit.optimizers import ES as ES
    from evofit.optimizers import GA as GA
    from evofit.optimizers import SSE as SSE
    from evofit.relational.relation import Relation as Relation
    from evofit.search.ask_tell import Search as Search
    from evofit.search.comparison import compare as compare
    from evofit.search.optimize import maximize as maximize
    from evofit.search.optimize import minimize as minimize
    from evofit.space import Choice as Choice
    from evofit.space import Float as Float
    from evofit.space import Int as Int
    from evofit.utils.errors import EvofitError as EvofitError

__version__ = "0.3.0"

# Names are imported lazily, so that `import evofit` and `evofit --help` stay fast.
_EXPORT_MODULES = {
    "AutoClassifier": "estimators.automl",
    "AutoRegressor": "estimators.automl",
    "Autoencoder": "autoencoder.estimator",
    "Choice": "space",
    "CustomLearner": "learners.custom",
    "ES": "optimizers",
    "EvofitError": "utils.errors",
    "Float": "space",
    "Forecaster": "forecasting.estimator",
    "GA": "optimizers",
    "Int": "space",
    "Relation": "relational.relation",
    "SSE": "optimizers",
    "Search": "search.ask_tell",
    "SearchCV": "integrations.search_cv",
    "compare": "search.comparison",
    "load": "loading",
    "maximize": "search.optimize",
    "minimize": "search.optimize",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'evofit' has no attribute {name!r}")
    return getattr(import_module(f"evofit.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
