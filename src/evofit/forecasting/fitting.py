"""Start, resume or reload the run of a `Forecaster`."""

import json

import numpy as np

from evofit.forecasting.backtest import Backtest
from evofit.forecasting.config import DEFAULT_TIME_BUDGET, ForecastConfig, ForecastData
from evofit.forecasting.ensemble import Ensemble, Support
from evofit.forecasting.features import LOCAL_LEARNERS
from evofit.forecasting.history import History, format_keys
from evofit.forecasting.summary import build_summary, describe_history, describe_result
from evofit.forecasting.trainer import CandidateEvaluator, ForecastTrainer, sample_search_panel
from evofit.storage import RunDirectory, compute_fingerprint
from evofit.utils.arrays import resolve_seed
from evofit.utils.serialization import serialize_fields

JOB = "forecast"
MODEL_FILENAME = "model.evofit"
_ENSEMBLE_FILENAME = "candidates/ensemble.zip"
_ROWS_PER_SECOND = 4000  # training rows of one candidate, for each second of the budget
_MIN_PARALLEL_SECONDS = 10  # starting workers takes about two


def fit_forecast_model(
    data: ForecastData, config: ForecastConfig, run_directory: RunDirectory
) -> Ensemble:
    """Return the ensemble, and append its summary to the journal."""
    encoder, history, budget = data.encoder, data.history, config.budget
    seed = config.random_state
    seed = resolve_seed(run_directory.stored_settings.get("seed") if seed is None else seed)
    series, panel = sample_search_panel(history.panel, seed)
    backtest = Backtest.from_panel(panel, [*data.seasons, 1][0])
    learners, notes = config.learners, describe_history(encoder, history)
    if not backtest.is_complete:
        learners = [name for name in learners if name in LOCAL_LEARNERS] or ["theta", "ets"]
        notes.append(
            f"The history is too short to train at horizon={config.horizon}, so only local "
            f"learners were used, and the backtest has {min(backtest.span, config.horizon)} steps."
        )
    seconds = budget.time_limit or DEFAULT_TIME_BUDGET / 2
    row_count = int(np.clip(_ROWS_PER_SECOND * seconds, 10_000, 75_000))
    calendar, support = encoder.make_calendar(panel), Support.from_panel(panel)
    evaluator = CandidateEvaluator(
        panel, calendar, data.seasons, backtest, support, row_count, seed
    )
    trainer = ForecastTrainer(evaluator, learners, config.optimizer, budget, run_directory)
    settings = {
        **serialize_fields(encoder.schema),
        "frequency": encoder.frequency.alias,
        "season_lengths": data.seasons,
        "learners": learners,
        "data": _compute_data_fingerprint(history) if run_directory.path else None,
        **trainer.search.get_settings(),
    }
    run_directory.begin_run(settings)
    limits, journal = [budget.time_limit, budget.max_trials], run_directory.records.journal
    is_finished = journal and journal[-1].get("limits") == limits
    if is_finished and (content := run_directory.load_archive(_ENSEMBLE_FILENAME)):
        return Ensemble.from_data(content["ensemble"])

    is_brief = seconds < _MIN_PARALLEL_SECONDS or panel.lengths.sum() < 2000
    result = trainer.train(1 if is_brief else config.worker_count, config.executor, config.verbose)
    run_directory.save_archive(_ENSEMBLE_FILENAME, {"ensemble": result.ensemble.to_data()})
    if failed := [trial for trial in result.trials if trial.state == "failed"]:
        notes.append(f"{len(failed)} trials failed. The first: {failed[0].error}")
    if not result.trials:
        notes.append("No trial finished, so the model is seasonal naive. Raise time_budget.")
    sample = History(history.keys.iloc[series], panel)
    summary = build_summary(encoder, sample, evaluator, result)
    summary |= {"series_count": history.panel.series_count, "notes": notes}
    summary |= {"warnings": data.warnings, "seconds": budget.elapsed_seconds}
    summary["description"] = describe_result(summary)
    run_directory.append_record(summary | {"limits": result.stopped != "interrupted" and limits})
    return result.ensemble


def _compute_data_fingerprint(history: History) -> str:
    panel, keys = history.panel, json.dumps(format_keys(history.keys)).encode()
    # Standardising a covariate rounds differently for another order of the rows.
    covariates = (values.round(3) + 0 for values in (panel.known, panel.past, panel.static))
    arrays = panel.offsets, panel.first_periods, panel.values, np.frombuffer(keys, np.uint8)
    return compute_fingerprint(*arrays, *covariates)
