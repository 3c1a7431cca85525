"""Load a saved model or search."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from evofit.search.result import Result
from evofit.storage import read_archive, read_run
from evofit.storage.estimator_params import deserialize_params
from evofit.storage.files import PathLike
from evofit.utils.errors import EvofitError
from evofit.utils.serialization import CorruptModelError

_MODEL_FILENAME = "model.evofit"
_AUTOML_MIGRATION = "evofit.persistence.migrations.automl_models:migrate_automl_model"
_AUTOENCODER_MIGRATION = "evofit.persistence.migrations.autoencoders:migrate_autoencoder"
# By stored name: the class, and the function that converts older content. They are imported lazily.
_MODEL_TYPES = {
    "AutoRegressor": ("evofit.estimators.automl:AutoRegressor", _AUTOML_MIGRATION),
    "AutoClassifier": ("evofit.estimators.automl:AutoClassifier", _AUTOML_MIGRATION),
    "AutoMixed": ("evofit.estimators.automl:AutoMixed", _AUTOML_MIGRATION),
    "Forecaster": ("evofit.forecasting.estimator:Forecaster", "builtins:dict"),
    "Autoencoder": ("evofit.autoencoder.estimator:Autoencoder", _AUTOENCODER_MIGRATION),
}


def load(path: PathLike, *, trusted: Sequence[str] = ()) -> Any:
    """Return a saved model, or what a run directory holds: a model, or a search's result so far.

    No code in the files is run, and a search that is still running is not disturbed.

    Args:
        path: a file that `save` wrote, or a run directory.
        trusted: for a model with a `CustomLearner`, the names of the estimator types that may be
            rebuilt beyond those that skops trusts by default.

    Example:
        >>> import tempfile, evofit as ef
        >>> directory = tempfile.mkdtemp()
        >>> _ = ef.minimize(lambda p: p["n"], {"n": ef.Int(1, 3)}, run_dir=directory, verbose=0)
        >>> ef.load(directory).best_params
        {'n': 1}
    """
    path = Path(path)
    if path.is_dir():
        records = read_run(path)
        if records.job == "search":
            with _report_corruption(path):
                return Result.from_records(records)
        if not (path / _MODEL_FILENAME).exists():
            raise EvofitError(f"{path} has no {_MODEL_FILENAME} yet. Resume the run to finish it.")
        path /= _MODEL_FILENAME
    content = read_archive(path)
    if str(content.get("class")) not in _MODEL_TYPES:
        raise EvofitError(f"{path} is not an evofit model.")
    model_type, migrate_content = map(resolve_name, _MODEL_TYPES[content["class"]])
    from evofit.persistence.validation import validate_loaded_model  # it imports pandas

    with _report_corruption(path):
        content = migrate_content(content | {"params": deserialize_params(content["params"])})
        model = model_type.from_data(content, trusted)
    with _report_corruption(path, reraised=()):
        validate_loaded_model(model, content)
    return model


@contextmanager
def _report_corruption(path: Path, reraised: Any = EvofitError) -> Iterator[None]:
    try:
        yield
    except CorruptModelError as error:
        raise EvofitError(f"{path} is damaged: {error.args[0]}.") from error
    except reraised:
        raise
    except Exception as error:  # edited data can raise anything, including MemoryError
        raise EvofitError(f"{path} is damaged: {error!r:.200}.") from error
