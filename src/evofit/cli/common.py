"""Console output, run directories, saved models and the Dask connection."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from evofit.storage import RunDirectory
from evofit.storage.run_directory import HEADER_FILENAME
from evofit.utils.errors import EvofitError, import_extra

type Printer = Callable[..., None]  # prints each argument on its own line

MODEL_FILENAME, REPORT_FILENAME, CODES_FILENAME = "model.evofit", "report.html", "codes.csv"
_SHAPES_FILENAME = "shape_functions.csv"


def make_printer(args: Namespace) -> Printer:
    def print_lines(*lines: str) -> None:
        if lines and not args.quiet:
            print(*lines, sep="\n", flush=True)

    return print_lines


def format_frame(frame: Any) -> str:
    return str(frame.to_string(index=False, na_rep="", float_format="{:.4g}".format))


def has_run(directory: Path) -> bool:
    return (directory / HEADER_FILENAME).exists()


def check_run_directory(directory: Path, print_lines: Printer) -> None:
    """Announce a run that will be resumed, or raise if other files would be overwritten."""
    if has_run(directory):
        print_lines(f"{directory} holds a run, which is resumed if its data and settings match.")
        return
    for name in (MODEL_FILENAME, REPORT_FILENAME, CODES_FILENAME, _SHAPES_FILENAME):
        if (path := directory / name).exists():
            raise EvofitError(f"{path} exists and would be overwritten. Choose another --out.")


def finalize_run(directory: Path, job: str, record: dict[str, Any]) -> None:
    """Append a `record` that was computed from the table to the journal, and write the report."""
    from evofit.report import write_report

    with RunDirectory(directory, job) as run:
        run.begin_run(run.stored_settings)
        run.append_record(record)
        write_report(directory, directory / REPORT_FILENAME)


def write_shape_functions(model: Any, directory: Path, print_lines: Printer) -> None:
    """Write the lookup tables of an additive model, and do nothing for another model."""
    from evofit.io.writer import write_table

    if model.additive:
        write_table(model.shape_functions_, directory / _SHAPES_FILENAME)
        print_lines(f"Wrote the model's lookup tables to {directory / _SHAPES_FILENAME}.")


def get_model_path(args: Namespace) -> Path:
    return Path(args.model / MODEL_FILENAME if args.model.is_dir() else args.model)


def load_model(args: Namespace, *, accept_forecaster: bool = False) -> Any:
    """Load an estimator of any kind, with the `--jobs` and decision threshold in `args`."""
    from evofit.loading import load

    model = load(get_model_path(args), trusted=args.trust)
    if hasattr(model, "make_future_frame"):
        if not accept_forecaster:
            raise EvofitError(f"{args.model} holds a Forecaster, which only `predict` accepts.")
    elif not hasattr(model, "n_features_in_"):
        raise EvofitError(f"{args.model} holds no model that predicts rows.")
    model.set_params(n_jobs=args.jobs)
    costs = {name: getattr(args, name) for name in ("false_positive_cost", "false_negative_cost")}
    if args.threshold is not None or any(costs.values()):
        if not hasattr(model, "set_threshold"):
            raise EvofitError(
                f"--threshold and the costs need a classifier; got {type(model).__name__}."
            )
        model.set_threshold(args.threshold, **costs)
    return model


def check_output_path(output_path: Path | None, input_paths: list[Path]) -> None:
    for path in input_paths:
        if output_path and output_path.is_file() and path.is_file() and output_path.samefile(path):
            raise EvofitError(f"--out would overwrite {path}. Choose another name.")


def connect_scheduler(address: str | None) -> AbstractContextManager[Any]:
    """Return a context that yields a Dask client, or None if `address` is None."""
    if address is None:
        return nullcontext()
    distributed = import_extra("distributed", "dask")
    try:
        client: AbstractContextManager[Any] = distributed.Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise EvofitError(f"No Dask scheduler answers at {address}: {error}") from error
    return client
