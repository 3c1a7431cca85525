"""Makino and Kita's comparison of optimisers on a stack of four learners.

The paper gives no ranges, budget or meta-learner, so those are ours. The ranges are finite, and
every candidate is fitted once, so all optimisers and runs search exactly the same function.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from evofit.automl.config import AutoMLConfig, FitRequest
from evofit.automl.context import make_worker_dataset
from evofit.automl.dataset import Dataset
from evofit.automl.genome import CandidateConfig, GeneBlock, decode_stack, make_stack_space
from evofit.automl.jobs import FoldJob
from evofit.automl.prepared_dataset import prepare_dataset
from evofit.automl.worker_dataset import WorkerDataset
from evofit.ensemble.bagging import make_fold_predictor
from evofit.ensemble.meta_learner import OutOfFoldData, fit_stack, predict_cross_fitted
from evofit.features.generator import FeatureBatch
from evofit.learners import resolve_learners
from evofit.model_selection.sampling import SamplingPlan
from evofit.optimizers import GA, SSE, Algorithm
from evofit.papers.batch import run_tasks
from evofit.report.page import Page
from evofit.report.schemata import plot_schemata
from evofit.report.search_figures import plot_comparison
from evofit.search.comparison import Comparison, compare
from evofit.search.trial import Trial
from evofit.space import Choice, Params, Space
from evofit.storage import RunDirectory, compute_fingerprint
from evofit.tables.frames import FileTable, get_parse_options, to_frame
from evofit.utils.arrays import Array, make_rng, resolve_seed
from evofit.utils.concurrency import limit_blas_threads
from evofit.utils.errors import EvofitError, import_extra

_GRID_RNG_LABEL, _ROWS_RNG_LABEL = "grid", "rows"
FULL, QUICK = (10, 200), (3, 60)  # runs and trials
MAX_ROWS = 6000
FOLDS = 3
GRIDS: dict[str, dict[str, list[Any]]] = {
    "mlp": {
        "width": [16, 32, 64],
        "depth": [1, 2, 3],
        "learning_rate": [0.001, 0.003, 0.01],
        "decay": [0.01, 1.0],
    },
    "xgboost": {
        "max_depth": [2, 4, 6, 8],
        "learning_rate": [0.05, 0.1, 0.25],
        "subsample": [0.5, 1.0],
        "min_child_weight": [1, 16],
    },
    "random_forest": {
        "trees": [10, 40],
        "max_features": [0.25, 0.5, 1.0],
        "min_samples_leaf": [1, 3, 8, 20],
    },
    "knn": {"neighbours": [1, 2, 4, 8, 16, 32, 64], "by_distance": [False, True]},
}
FIXED: dict[str, Params] = {
    "mlp": {"epochs": 30, "dropout": 0.0, "embed": False, "optimizer": "soap"},
    "xgboost": {"colsample_bynode": 1.0, "reg_lambda": 1.0},
}
OPTIMIZERS: dict[str, str | Algorithm] = {
    "SSE, rank-based": SSE(),
    "SSE, normal": SSE(mutation="normal"),
    "GA": GA(population=20, tournament=3),
    "TPE": "tpe",
    "CMA-ES": "cmaes",
    "random": "random",
    "evofit default": "auto",
}


def _fit_candidate(
    dataset: WorkerDataset, X_test: FeatureBatch, config: CandidateConfig
) -> dict[str, Any]:
    config = CandidateConfig(config.learner, config.params | FIXED.get(config.learner, {}))
    validation, test = np.empty((len(dataset.y), 1)), np.zeros((len(X_test), 1))
    for fold in range(FOLDS):
        result = dataset(FoldJob(config, fold, planned_seconds=60))
        validation[dataset.plan.get_fold_indices(fold)[1]] = result.out_of_fold
        test += make_fold_predictor(dataset.learners[config.learner], result.model)(X_test) / FOLDS
    return {"validation": validation, "test": test}


def _list_configs(learner: str, block: GeneBlock) -> list[CandidateConfig]:
    space = Space(block)
    genomes = np.array(list(space.iterate_configurations(make_rng(0, _GRID_RNG_LABEL))))
    return [CandidateConfig(learner, params) for params in space.decode_genomes(genomes)]


def _compute_r2(y: Array, predicted: Array) -> float:
    return float(1 - np.mean((predicted[:, 0] - y) ** 2) / y.var())


def run_experiment(
    X: pd.DataFrame | FileTable, y: pd.Series, path: Path, *, quick: bool, seed: int, workers: int
) -> Page:
    import_extra("optuna", "optuna")
    learners = resolve_learners(list(GRIDS))
    usable = np.flatnonzero(y.notna())
    if len(usable) < 50:
        raise EvofitError(f"--data must have at least 50 labelled rows; got {len(usable)}.")
    rows = make_rng(resolve_seed(seed), _ROWS_RNG_LABEL).permutation(usable)[
        : 600 if quick else MAX_ROWS
    ]
    test, train = np.split(rows, [len(rows) * 3 // 10])
    frame, reading = to_frame(X), get_parse_options(X)
    inputs = Dataset.from_arguments(
        FileTable(frame.iloc[train], reading), y.iloc[train], None, None, classify=False
    )
    request = FitRequest.resolve(AutoMLConfig(cv=FOLDS, n_jobs=workers, random_state=seed), inputs)
    setup, table = prepare_dataset(request, SamplingPlan(len(train), FOLDS, FOLDS))
    dataset = make_worker_dataset(request, setup, table, learners)
    y_test = setup.objective.encode(y.iloc[test].to_numpy(float))

    blocks: dict[str, GeneBlock] = {
        learner: {
            name: Choice(v[::2] if quick and len(v) > 2 else v, ordered=True)
            for name, v in grid.items()
        }
        for learner, grid in GRIDS.items()
    }
    configs = [s for learner, block in blocks.items() for s in _list_configs(learner, block)]
    with RunDirectory(path, "Makino and Kita's experiment") as run_directory:
        run_directory.begin_run(
            {
                "data": compute_fingerprint(
                    table.values.astype(np.float32), y.iloc[rows].to_numpy(float)
                ),
                "quick": quick,
                "seed": seed,
            }
        )
        X_test = setup.encoder.transform(frame.iloc[test], options=reading).values
        work = partial(_fit_candidate, dataset, FeatureBatch(X_test.astype(setup.dtype)))
        results = run_tasks(
            work, {config.key: config for config in configs}, run_directory, workers
        )
    block_ids = dataset.plan.assign_blocks(np.arange(len(train)), 3)

    @cache
    def score_stack(keys: tuple[str, ...]) -> tuple[float, float]:
        def stack_predictions(split: str, rows: int) -> Array:
            return np.array([results[key][split] for key in keys]).reshape(len(keys), rows, 1)

        out_of_fold = OutOfFoldData(
            dataset.objective,
            stack_predictions("validation", len(train)),
            dataset.y,
            dataset.weights,
        )
        on_test = fit_stack(out_of_fold)(stack_predictions("test", len(test)))
        return _compute_r2(
            dataset.y, predict_cross_fitted(fit_stack, out_of_fold, block_ids)
        ), _compute_r2(y_test, on_test)

    def compute_validation_r2(params: Params) -> float:
        return score_stack(tuple(config.key for config in decode_stack(params)))[0]

    def compute_test_r2(trial: Trial) -> float:
        return score_stack(tuple(config.key for config in decode_stack(trial.params)))[1]

    runs, trials = QUICK if quick else FULL
    with limit_blas_threads():
        comparison = compare(
            compute_validation_r2,
            make_stack_space(blocks),
            OPTIMIZERS,
            n_trials=trials,
            repeats=runs,
            seed=seed,
            direction="maximize",
        )

    page = Page("Makino and Kita: AutoML with the Stochastic Schemata Exploiter")
    page.lead = [
        f"{runs} runs of {trials} trials for each optimiser, "
        f"over stacks of {len(configs)} candidates.",
        f"{len(train):,} rows are cross-validated and {len(test):,} held out, "
        f"of {len(usable):,} in all.",
    ]
    table = comparison.table.rename(columns={"mean": "validation R²"})
    table["test R²"] = [
        comparison.best_so_far(name, compute_test_r2)[:, -1].mean() for name in table.index
    ]
    page.add_table(
        "At the last trial",
        table.reset_index().to_dict("records"),
        "low and high are a 95% interval; p_value is a rank test against the first row.",
    )
    page.add_plot(
        "Validation R² against trials", partial(_plot_curves, None, "validation R²"), comparison
    )
    page.add_plot(
        "Test R² of the best stack so far",
        partial(_plot_curves, compute_test_r2, "test R²"),
        comparison,
    )
    page.add_plot(
        "One run of SSE with rank-based mutation",
        plot_schemata,
        comparison.results["SSE, rank-based"][0],
    )
    return page


def _plot_curves(
    measure: Callable[[Trial], float] | None, name: str, comparison: Comparison
) -> Figure:
    """Limit the axis to the curves from trial 10 on, where the optimisers differ."""
    figure = plot_comparison(comparison, measure, name)
    later = comparison.curves(measure).query("trials >= 10")
    if later["low"].min() < later["high"].max():
        figure.axes[0].set_ylim(later["low"].min(), later["high"].max())
    return figure
