"""Select and write the report page for a run."""

from typing import Any

from evofit.automl.multioutput import MULTIOUTPUT_JOB
from evofit.report.autoencoder import add_examples_record, build_autoencoder_page
from evofit.report.automl_page import build_automl_page
from evofit.report.forecast import build_forecast_page
from evofit.report.multioutput_page import build_multioutput_page
from evofit.report.plotting import NothingToPlotError, get_records
from evofit.report.search_page import build_search_page
from evofit.storage.files import PathLike


def write_report(source: Any, path: PathLike, X: Any = None) -> None:
    """Write one HTML file, which works offline.

    Args:
        source: a fitted model, a search's result, or a run directory in any state.
        path: the file to write.
        X: a table. A fitted autoencoder's report then leads with its most anomalous rows.

    Example:
        >>> report.write_report(result, "report.html")
    """
    records = get_records(source) if X is None else add_examples_record(source, X)
    # The AutoML page also queries the model, so it needs more than the records.
    builders = {
        "automl": lambda _: build_automl_page(source),
        MULTIOUTPUT_JOB: build_multioutput_page,
        "forecast": build_forecast_page,
        "search": build_search_page,
        "autoencoder": build_autoencoder_page,
    }
    if records.job not in builders:
        raise NothingToPlotError(f"A run of {records.job} writes its own report.")
    builders[records.job](records).write_html(path)
