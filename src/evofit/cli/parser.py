"""The subcommands and their options. Only argparse is imported, so that `--help` is instant."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from evofit import __version__
from evofit.cli import options
from evofit.cli.options import TABLE_HELP, AddArgument, parse_positive, parse_probability


class _StoreOnce(argparse.Action):
    """Joins repeated lists and rejects conflicting values, where argparse keeps the last."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option: Any = None
    ) -> None:
        given = vars(namespace).setdefault("given_options", set())
        previous = getattr(namespace, self.dest)
        if self.dest in given and self.nargs in ("+", "*"):
            values = [*previous, *values]
        elif self.dest in given and values != previous:
            parser.error(f"{option} takes one value; got {previous} and {values}")
        given.add(self.dest)
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"evofit: {message}. See `{self.prog} --help`.\n")


def _parse_cv(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _add_fit_arguments(add: AddArgument) -> None:
    add("file", type=Path, nargs="?", help=TABLE_HELP)
    add(
        "--target", action="append", metavar="COLUMN", help="the column to predict; may be repeated"
    )
    add("--demo", action="store_true", help="use a generated table of loans")
    add("--time", type=parse_positive, metavar="SECONDS", help="default: 60; 15 for the demo")
    add("--max-trials", type=int, metavar="N", help="without --time, the run is reproducible")
    tasks = ["regression", "classification", "binary", "multiclass"]
    add("--task", choices=tasks, help="default: inferred")
    add(
        "--metric",
        help="rmse, mae, poisson, pinball:0.9, log_loss, auc, f1, ... or a scikit-learn scorer",
    )
    add("--pos-label", metavar="LABEL", help="default: yes, true or 1, or else the rarer class")
    add("--exposure", metavar="COLUMN", help="predictions are proportional to this column")
    add("--cv", type=_parse_cv, metavar="N|time", help="folds, or 'time' for rows in time order")
    add("--time-column", metavar="COLUMN", help="orders the rows in time; implies time splits")
    options.add_schema_option(add)
    options.add_type_option(add)
    add("--groups", metavar="COLUMN", help="rows that share a value stay in one fold")
    add("--weights", metavar="COLUMN", help="the sample weights")
    add("--learners", nargs="+", metavar="NAME", help="default: all but random_forest")
    add("--no-breeding", action="store_true", help="do not search for generated features")
    add("--text-model", metavar="NAME|DIRECTORY", help="add this ONNX model's sentence embeddings")
    add("--exportable", action="store_true", help="use only what `evofit export` can write")
    add(
        "--monotonic",
        type=options.parse_direction,
        nargs="+",
        default=[],
        metavar="COLUMN=1|-1",
        help="the prediction never falls (1) or never rises (-1) as this column rises",
    )
    add("--additive", action="store_true", help="fit a sum of lookup tables, and write them as CSV")
    add("--max-predict-ms", type=parse_positive, metavar="MS", help="the latency limit for one row")
    options.add_search_options(add)
    options.add_training_options(add)


def _add_forecast_arguments(add: AddArgument) -> None:
    add("file", type=Path, help=f"one row for each series and period, in {TABLE_HELP}")
    add("--target", required=True, metavar="COLUMN", help="the column to forecast")
    add("--time-column", required=True, metavar="COLUMN", help="dates, or integers")
    add("--horizon", required=True, type=int, metavar="N", help="the periods to forecast")
    add("--series", nargs="+", default=[], metavar="COLUMN", help="these identify a series")
    add("--known", nargs="+", default=[], metavar="COLUMN", help="covariates known in advance")
    add("--future", type=Path, metavar="FILE", help="the rows to forecast, with the known columns")
    add(
        "--quantiles",
        type=parse_probability,
        nargs="+",
        default=[0.1, 0.5, 0.9],
        metavar="Q",
        help="default: 0.1 0.5 0.9",
    )
    add("--mean", action="store_true", help="add the mean beside the median")
    add("--frequency", help="such as h, D, B, W or MS (default: inferred)")
    add("--season-lengths", type=int, nargs="+", metavar="N", help="1 for none (default: inferred)")
    add(
        "--absent-periods",
        choices=["missing", "zero", "error"],
        default="missing",
        help="what a period with no row means (default: missing)",
    )
    add(
        "--duplicates",
        choices=["error", "sum", "mean"],
        default="error",
        help="how to combine rows of one series and period (default: error)",
    )
    options.add_type_option(add)
    add("--time", type=parse_positive, metavar="SECONDS", help="the time budget (default: 60)")
    add("--max-trials", type=int, metavar="N", help="the candidates to try")
    add("--learners", nargs="+", metavar="NAME", help="some of theta, ets, linear, lightgbm, mlp")
    add("--optimizer", default="auto", help="auto, sse, ga, es, cmaes, tpe or random")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler's workers")
    options.add_training_options(add)


def _add_refit_arguments(add: AddArgument) -> None:
    options.add_model_options(add)
    add("file", type=Path, help="the rows to train on, with their true values")
    add("--out", type=Path, required=True, metavar="DIRECTORY", help="a new run directory")
    add("--target", metavar="COLUMN", help="the true values (default: as at fit)")
    add("--groups", metavar="COLUMN", help="rows that share a value stay in one fold")
    add("--weights", metavar="COLUMN", help="the sample weights")
    options.add_schema_option(add)
    add("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler's workers")
    add("--quiet", action="store_true", help="print only errors")
    options.add_read_options(add)


def _add_predict_arguments(add: AddArgument) -> None:
    options.add_model_options(add)
    add("file", type=Path, nargs="?", help="the new rows; for a forecaster, the future rows")
    options.add_schema_option(add)
    add("--history", type=Path, metavar="FILE", help="forecast from the end of this table")
    add("--mean", action="store_true", help="add a forecast's mean beside its median")
    add("--out", type=Path, metavar="FILE", help="CSV, TSV, JSON Lines, Parquet or xlsx")
    add("--probabilities", "--proba", action="store_true", help="add a column for each class")
    add(
        "--interval",
        type=parse_probability,
        metavar="COVERAGE",
        help="add a prediction interval with this coverage, such as 0.9",
    )
    add("--quantiles", type=parse_probability, nargs="+", metavar="Q", help="such as 0.1 0.9")
    add("--explain", type=int, metavar="N", help="add each row's N main reasons")
    add("--direction", choices=["up", "down"], help="only reasons that move the prediction so")
    options.add_keep_option(add)
    options.add_read_options(add)


def _add_evaluate_arguments(add: AddArgument) -> None:
    options.add_model_options(add)
    add("file", type=Path, help="rows with their true values")
    options.add_schema_option(add)
    add(
        "--target",
        metavar="COLUMN",
        help="the true values (default: as at fit); of several targets, the one to score",
    )
    add("--groups", metavar="COLUMN", help="rows that share a value are resampled together")
    add("--weights", metavar="COLUMN", help="the sample weights")
    add("--baseline", type=Path, metavar="RUN", help="a model, or its run, to compare with")
    add("--out", type=Path, metavar="FILE", help="also write the scores as a table")
    options.add_read_options(add)


def _add_export_arguments(add: AddArgument) -> None:
    options.add_model_options(add)
    add("--out", type=Path, metavar="FILE", help="default: the model's path, with .onnx")
    add("--interval", type=parse_probability, metavar="COVERAGE", help="add lower and upper")
    options.add_jobs_option(add)


def _parse_layer_size(text: str) -> float:
    return int(text) if text.isdecimal() else parse_positive(text)


def _add_autoencode_arguments(add: AddArgument) -> None:
    add("file", type=Path, help=TABLE_HELP)
    options.add_keep_option(add)
    options.add_type_option(add)
    add(
        "--contamination",
        type=parse_positive,
        metavar="FRACTION",
        help="the fraction of rows to flag, up to 0.5 (default: an automatic threshold)",
    )
    add("--fill", action="store_true", help="also write the table with missing values imputed")
    add(
        "--hidden",
        type=_parse_layer_size,
        nargs="+",
        default=[0.5],
        metavar="N",
        help="units, or a ratio of the inputs, per layer (default: 0.5)",
    )
    add("--loss", choices=["mse", "mae"], default="mse")
    add("--activation", default="sigmoid", help="sigmoid, tanh, relu, step or linear")
    add("--optimizer", choices=["auto", "ga", "es"], default="auto")
    add("--generations", type=int, metavar="N", help="the maximum per layer")
    add("--time", type=parse_positive, metavar="SECONDS", help="default: until convergence")
    options.add_training_options(add)


def _add_tune_arguments(add: AddArgument) -> None:
    add("--space", type=Path, required=True, metavar="FILE", help="the parameters, in TOML")
    add("--trials", type=int, metavar="N", help="in total (default: 100, unless --time is given)")
    add("--time", type=parse_positive, metavar="SECONDS", help="the total time budget")
    add(
        "--out",
        type=Path,
        default=Path("study"),
        metavar="DIRECTORY",
        help="the run directory (default: study); a run in it is resumed",
    )
    add("--maximize", action="store_true", help="higher scores are better")
    add(
        "--directions",
        nargs="+",
        choices=["minimize", "maximize"],
        metavar="DIRECTION",
        help="minimize or maximize, for each of several scores",
    )
    add(
        "--pattern",
        metavar="REGEX",
        help="finds the score, as in 'loss=(\\S+)'. The last match counts, and earlier ones drive "
        "pruning (default: the last number on standard output)",
    )
    add("--grace", type=parse_positive, metavar="STEP", help="prune no trial before this step")
    add(
        "--start",
        action="append",
        nargs="+",
        metavar="NAME=VALUE",
        help="values to try first; repeat the option for several starting points",
    )
    add("--allow-edits", action="store_true", help="keep the scores if the program's files change")
    add("--no-prune", action="store_true", help="run every trial to its end")
    add("--template", type=Path, metavar="FILE", help="a config to fill in; {config} is the copy")
    add("--jobs", type=int, default=1, metavar="N", help="concurrent trials (default: 1)")
    options.add_search_options(add)
    add("--seed", type=int, help="default: that of the run being resumed, or 0")
    add("--quiet", action="store_true", help="print only errors")
    add(
        "program",
        nargs=argparse.REMAINDER,
        metavar="-- PROGRAM ...",
        help="the command, with {name} for a parameter, {name:--flag} for a flag, "
        "and {trial}, {folder} or {worker}",
    )


def _add_report_arguments(add: AddArgument) -> None:
    add("directory", type=Path, help="a run directory, finished or not")
    add("--out", type=Path, metavar="FILE", help="default: report.html in the directory")


def _add_reproduce_arguments(add: AddArgument) -> None:
    add("paper", choices=["okada", "makino"])
    add("--data", type=Path, nargs="+", metavar="FILE", help="okada: optdigits.tra; makino: tables")
    add("--target", metavar="COLUMN", help="makino: the column to predict")
    add("--drop", nargs="+", default=[], metavar="COLUMN", help="makino: columns to ignore")
    add("--loss", choices=["mse", "mae"], default="mse", help="okada: the paper uses mse")
    add("--quick", action="store_true", help="a smaller experiment that takes under a minute")
    add("--out", type=Path, metavar="DIRECTORY", help="default: the paper's name")
    add("--seed", type=int, default=0, help="default: 0")
    options.add_read_options(add)


_COMMANDS = {
    "fit": (_add_fit_arguments, "find an ensemble model for a table"),
    "forecast": (_add_forecast_arguments, "forecast one or many time series"),
    "refit": (_add_refit_arguments, "train a saved model's members on new rows, with no search"),
    "predict": (_add_predict_arguments, "apply a saved model to new rows"),
    "evaluate": (_add_evaluate_arguments, "score a saved model on labelled rows, and find drift"),
    "export": (_add_export_arguments, "write a saved model as one ONNX file, for onnxruntime"),
    "autoencode": (_add_autoencode_arguments, "find anomalies, impute and compress a table"),
    "tune": (_add_tune_arguments, "find the best parameters for any program"),
    "report": (_add_report_arguments, "write the HTML report of a run directory"),
    "reproduce": (_add_reproduce_arguments, "repeat the experiment of one of the two papers"),
}


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="evofit", description="Evolutionary machine learning for tables.")
    parser.add_argument("--version", action="version", version=f"evofit {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_arguments, summary) in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = subparsers.add_parser(name, help=summary, description=description)
        add_arguments(subparser.add_argument)
    return parser
