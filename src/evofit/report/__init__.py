"""The HTML report and its plots. Each takes a model, a result or a run directory's path.

A plot is a Matplotlib figure. If the run has no data for it, it raises an `EvofitError`.

Example:
    The functions' examples continue from this one.

    >>> import evofit as ef
    >>> import numpy as np
    >>> from evofit import report
    >>> X = np.random.default_rng(0).uniform(1, 2, (400, 3))
    >>> y = X[:, 0] / X[:, 1]
    >>> regressor = ef.AutoRegressor(max_trials=4, cv=3, random_state=0, verbose=0).fit(X, y)
    >>> classifier = ef.AutoClassifier(max_trials=1, cv="time", verbose=0).fit(X, y > 1)
    >>> autoencoder = ef.Autoencoder(2, generations=50).fit(X)
    >>> series = {"step": range(400), "y": y}
    >>> forecaster = ef.Forecaster(5, "step", max_trials=1, verbose=0).fit(series, "y")
    >>> space = {"x": ef.Float(-1, 1), "n": ef.Int(1, 9)}
    >>> objective = lambda params: params["x"] ** 2 + params["n"]
    >>> result = ef.minimize(objective, space, 100, optimizer="sse", verbose=0)
"""

from evofit.report.autoencoder import plot_loss, plot_reconstructions, plot_scores
from evofit.report.error_figures import (
    plot_calibration,
    plot_confusion,
    plot_error_by_horizon,
    plot_error_over_time,
    plot_precision_recall,
    plot_residuals,
)
from evofit.report.forecast import plot_error_by_step, plot_forecasts
from evofit.report.model_figures import (
    plot_breeding,
    plot_effects,
    plot_importance,
    plot_latency,
    plot_stack,
)
from evofit.report.schemata import plot_schemata
from evofit.report.search_figures import (
    plot_comparison,
    plot_parameter_importance,
    plot_pareto_front,
    plot_progress,
)
from evofit.report.shape_figures import plot_interactions, plot_shape_functions
from evofit.report.writing import write_report

__all__ = [
    "plot_breeding",
    "plot_calibration",
    "plot_comparison",
    "plot_confusion",
    "plot_effects",
    "plot_error_by_horizon",
    "plot_error_by_step",
    "plot_error_over_time",
    "plot_forecasts",
    "plot_importance",
    "plot_interactions",
    "plot_latency",
    "plot_loss",
    "plot_parameter_importance",
    "plot_pareto_front",
    "plot_precision_recall",
    "plot_progress",
    "plot_reconstructions",
    "plot_residuals",
    "plot_schemata",
    "plot_scores",
    "plot_shape_functions",
    "plot_stack",
    "write_report",
]
