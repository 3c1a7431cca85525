"""Run a peer, in an environment that has chronos-forecasting or autogluon.timeseries.

taskset -c 0 python -m benchmarks.forecasting.peers chronos2-direct
"""

import argparse
import tempfile
import time

from benchmarks.common import CORES
from benchmarks.forecasting.tasks import LEVELS, load_task, read_index


def make_chronos2():
    """Zero-shot, with the known covariates. Loading the model is not timed."""
    from chronos import Chronos2Pipeline

    pipeline = Chronos2Pipeline.from_pretrained("amazon/chronos-2", device_map="cpu")

    def predict_quantiles(task):
        forecast = pipeline.predict_df(
            task.train,
            future_df=task.test.drop(columns="target") if task.known_columns else None,
            id_column="series_id",
            prediction_length=task.horizon,
            quantile_levels=LEVELS,
        )
        return forecast[list(map(str, LEVELS))].to_numpy()

    return predict_quantiles


def make_autogluon():
    """60 s, with the default preset's statistical and tabular models, and Chronos-Bolt small."""
    local_names = "SeasonalNaive", "AutoETS", "DynamicOptimizedTheta"
    models = {name: {"n_jobs": CORES} for name in local_names}
    models |= {"RecursiveTabular": {}, "DirectTabular": {}}
    models["Chronos"] = {"model_path": "amazon/chronos-bolt-small"}
    return make_predictor(time_limit=60, hyperparameters=models)


def make_autogluon_chronos2():
    """Chronos-2 with AutoGluon's settings for it, which give the losses in peer_losses.csv."""
    models = {"Chronos2": {"model_path": "amazon/chronos-2"}}
    return make_predictor(skip_model_selection=True, hyperparameters=models)


def make_predictor(**fit_options):
    from autogluon.timeseries import TimeSeriesDataFrame, TimeSeriesPredictor

    def predict_quantiles(task):
        train = TimeSeriesDataFrame(task.train, id_column="series_id")
        test = TimeSeriesDataFrame(task.test, id_column="series_id")
        with tempfile.TemporaryDirectory() as directory:
            predictor = TimeSeriesPredictor(
                prediction_length=task.horizon,
                freq=task.frequency,
                eval_metric="SQL",
                eval_metric_seasonal_period=task.season_length,
                known_covariates_names=task.known_columns,
                path=directory,
                verbosity=0,
            ).fit(train, **fit_options)
            known = test[task.known_columns] if task.known_columns else None
            forecast = predictor.predict(train, known_covariates=known)
        return forecast.loc[test.index, list(map(str, LEVELS))].to_numpy()

    return predict_quantiles


def main():
    factories = {
        "autogluon": make_autogluon,
        "chronos2": make_autogluon_chronos2,
        "chronos2-direct": make_chronos2,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=factories)
    parser.add_argument("--sets", nargs="+", default=list(read_index().index))
    args = parser.parse_args()
    predict_quantiles = factories[args.peer]()
    for name in args.sets:
        task = load_task(name)
        start = time.perf_counter()
        quantiles = predict_quantiles(task)
        seconds = time.perf_counter() - start
        print(name, task.compute_scores(quantiles), f"{seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
