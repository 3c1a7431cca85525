"""The journal's record of a finished fit, which the estimator's attributes and the report read."""

from typing import Any

import numpy as np

from evofit.forecasting.backtest import Backtest
from evofit.forecasting.encoder import PanelEncoder, format_examples
from evofit.forecasting.history import History, describe_series
from evofit.forecasting.learners import LEVELS
from evofit.forecasting.trainer import CandidateEvaluator, TrainingResult
from evofit.utils.arrays import Array

type Summary = dict[str, Any]

EXAMPLE_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)
_EXAMPLE_COUNT = 3


def build_summary(
    encoder: PanelEncoder, sample: History, evaluator: CandidateEvaluator, result: TrainingResult
) -> Summary:
    """Return the scores, tables and example series. `sample` has the series that were searched."""
    backtest = evaluator.backtest
    table = backtest.compute_table(result.forecast, result.naive_forecast)

    def compute_mean(name: str) -> float:
        return float(np.average(table[name], weights=table["count"]))

    return {
        "kind": "summary",
        "target": encoder.schema.target,
        "horizon": encoder.schema.horizon,
        "frequency": encoder.frequency.alias,
        "season_lengths": evaluator.seasons,
        "score": compute_mean("quantile_loss"),
        "naive_score": compute_mean("naive_quantile_loss"),
        "mase": compute_mean("mase"),
        "naive_mase": compute_mean("naive_mase"),
        "coverage": compute_mean("coverage"),
        "window_count": len(np.unique(backtest.windows)),
        "backtest_span": backtest.span,
        "trial_count": len(result.trials),
        "stopped": result.stopped,
        "backtest": table,
        "leaderboard": _make_leaderboard(result),
        "columns": encoder.summarize_columns(),
        "examples": _make_examples(encoder, sample, backtest, result),
    }


def _make_leaderboard(result: TrainingResult) -> list[dict[str, Any]]:
    combination = result.ensemble.combination
    indices = {evaluation.number: index for index, evaluation in enumerate(result.selected)}
    rows = []
    for evaluation in sorted(result.evaluations, key=lambda evaluation: evaluation.loss):
        params, index = dict(evaluation.params), indices.get(evaluation.number)
        learner = params.pop("learner")
        rows.append(
            {
                "learner": learner,
                "score": evaluation.loss,
                "weight": 0.0 if index is None else float(combination.median_weights[index]),
                "spread_weight": 0.0 if index is None else float(combination.spread_weights[index]),
                "seconds": evaluation.fit_seconds,
                "params": {} if learner == "seasonal_naive" else params,
            }
        )
    return rows


def _make_examples(
    encoder: PanelEncoder, sample: History, backtest: Backtest, result: TrainingResult
) -> dict[str, list[dict[str, Any]]]:
    """Return the series of median and of highest loss in the last window, with their forecasts."""
    is_observed = ~np.isnan(backtest.actuals)
    origins = np.flatnonzero(is_observed.any(axis=1))
    origins = origins[backtest.windows[origins] == backtest.windows[origins].max()]
    losses = np.nanmean(backtest.compute_row_losses(result.forecast)[origins], axis=1)
    order = np.argsort(losses, kind="stable")
    worst_count = min(_EXAMPLE_COUNT, len(order) // 2)
    first = max((len(order) - _EXAMPLE_COUNT) // 2, 0)
    typical = order[first : min(first + _EXAMPLE_COUNT, len(order) - worst_count)]
    indices = np.concatenate([typical, order[::-1][:worst_count]])
    panel, series = sample.panel, backtest.origins.series[origins[indices]]
    panel = panel.select_history(series, panel.first_periods[series], panel.end_periods[series])
    # Without the known columns' future values, only the backtest can be shown.
    forecasts = None
    if not len(panel.known):
        forecasts = result.ensemble.predict_quantiles(panel, encoder.make_calendar(panel))
    levels, examples = np.searchsorted(LEVELS, EXAMPLE_LEVELS), []
    for position, origin in enumerate(origins[indices]):
        end, horizon = panel.final_origins.cells[position], panel.horizon
        distance = (
            sample.panel.final_origins.cells[series[position]] - backtest.origins.cells[origin]
        )
        length = min(panel.lengths[position], max(4 * horizon, 60))
        periods = panel.end_periods[position] + np.arange(-length, horizon)
        times = encoder.frequency.make_timestamps(periods)
        examples.append(
            {
                "name": describe_series(sample.keys, series[position]),
                "loss": float(losses[indices[position]]),
                "times": times.tolist()
                if times.dtype.kind == "i"
                else [t.isoformat() for t in times.tz_localize(None)],
                "values": _round_values(panel.values[end - length : end]),
                "backtest_start": int(length - distance),
                "backtest": _round_values(result.forecast[origin][:distance, levels]),
                "forecast": []
                if forecasts is None
                else _round_values(forecasts[position][:, levels]),
            }
        )
    return {"typical": examples[: len(typical)], "worst": examples[len(typical) :]}


def _round_values(values: Array) -> list[Any]:
    """Return nested lists of nine significant digits, with None for NaN."""
    if values.ndim > 1:
        return [_round_values(row) for row in values]
    return [None if np.isnan(value) else float(f"{value:.9g}") for value in values]


def describe_history(encoder: PanelEncoder, history: History) -> list[str]:
    """Return notes on the series that are not forecast from the table's last period."""
    origins = history.compute_origin_periods()
    if not len(ended := np.flatnonzero(origins < origins.max())):
        return []
    examples = format_examples(
        ended, lambda series: encoder.describe_period(history.keys, series, origins[series] - 1)
    )
    return [f"Series that end early are forecast from their own last period: {examples}."]


def describe_result(summary: Summary) -> list[str]:
    weights: dict[str, float] = {}
    for row in summary["leaderboard"]:
        weights[row["learner"]] = weights.get(row["learner"], 0) + row["weight"]
    ranked = sorted(weights.items(), key=lambda item: -item[1])
    blend = ", ".join(f"{name} {weight:.0%}" for name, weight in ranked if weight >= 0.005)
    seasons = " and ".join(map(str, summary["season_lengths"])) or "none"
    return [
        f"Forecasts {summary['target']!r} for {summary['series_count']:,} series, "
        f"{summary['horizon']:,} periods ahead. Frequency: {summary['frequency']}. "
        f"Season lengths: {seasons}.",
        f"Scaled quantile loss: {summary['score']:.4g} (seasonal naive: "
        f"{summary['naive_score']:.4g}). MASE: {summary['mase']:.4g} "
        f"({summary['naive_mase']:.4g}). The 80% intervals covered {summary['coverage']:.0%}.",
        f"Measured on {summary['window_count']} backtest windows in the last "
        f"{summary['backtest_span']:,} periods, which also chose the model.",
        f"Model: {blend} (from {summary['trial_count']} trials).",
    ]
