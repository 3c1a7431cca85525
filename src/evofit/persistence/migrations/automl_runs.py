"""Convert an AutoML run directory to the current format, before the run is resumed."""

from contextlib import suppress

from evofit.automl.checkpoint import MODEL_FILENAME
from evofit.automl.config import FitRequest
from evofit.persistence.migrations import format2_models, format2_runs
from evofit.persistence.migrations.automl_models import migrate_automl_model
from evofit.storage import RunDirectory, read_archive, write_archive
from evofit.utils.errors import EvofitError


def migrate_automl_run(request: FitRequest, directory: RunDirectory) -> None:
    """Raises, and converts nothing, if `request` does not match the stored run."""
    if directory.path is None or directory.format_version > format2_models.LAST_FORMAT:
        return
    format2_runs.convert_run(request, directory)
    with suppress(EvofitError):  # a missing or corrupt model is replaced at the end of the fit
        path = directory.path / MODEL_FILENAME
        write_archive(path, migrate_automl_model(read_archive(path)))
