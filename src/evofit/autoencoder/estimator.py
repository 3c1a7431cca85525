"""`Autoencoder`: its parameters, fitting and storage."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from evofit.autoencoder.density.models import DensityModels, has_missing_values
from evofit.autoencoder.density.threshold import add_rounding_margin
from evofit.autoencoder.inputs import InputEncoder, deserialize_input_encoder, fit_input_encoder
from evofit.autoencoder.network import ACTIVATIONS, Layer, Loss
from evofit.autoencoder.outliers import AnomalyDetectionMixin
from evofit.autoencoder.transforms import UNSAVED_LOSS
from evofit.optimizers import ES, GA
from evofit.parallel.interrupts import InterruptHandler
from evofit.search.budget import Budget, show_progress
from evofit.search.optimize import warn_if_interrupted
from evofit.space import describe_value
from evofit.storage import RunDirectory, RunRecords, compute_fingerprint, write_archive
from evofit.storage.estimator_params import serialize_params
from evofit.storage.files import PathLike
from evofit.tables.limits import check_memory
from evofit.utils.arrays import Array, resolve_seed
from evofit.utils.concurrency import limit_blas_threads, resolve_n_jobs
from evofit.utils.errors import EvofitError, check_count, check_name, check_positive
from evofit.utils.serialization import deserialize_fields, serialize_fields

if TYPE_CHECKING:  # the trainers load Numba, which a loaded model does not need
    from evofit.autoencoder.trainers.loop import TrainingConfig

_OPTIMIZERS: dict[str, GA | ES | None] = {"auto": None, "ga": GA(), "es": ES()}
_RUN_PARAMETERS = ("loss", "optimizer", "early_stopping", "init_range", "batch_size")
_ANOMALY_SCORES = ("auto", "population", "reconstruction")
# The error of a one-hot feature keeps decreasing long after its level is classified correctly.
_ONE_HOT_MIN_DELTA = 1e-4
# These bound a fractional `n_hidden`, so that memory is linear in the number of features.
_MAX_WEIGHTS, _MIN_WIDE_UNITS = 2**19, 32


class Autoencoder(AnomalyDetectionMixin, BaseEstimator):  # type: ignore[misc]
    """Compress a table, detect and explain its anomalous rows, and impute its missing values.

    Args:
        n_hidden: a count, a fraction of the features (rounded up), or a list of them for a stack.
            Beyond 1,024 features, a fraction gives at most max(32, 2**19 / features) units.
        column_types: "number", "category", "date" or "text" by column, to override inference.
            A declared column is never taken for an identifier.
        contamination: the fraction of training rows that `predict` flags, up to 0.5. "auto" flags
            at most 2% of a clean table, and more only if they are plainly corrupt.
        anomaly_score: "population" is the loss under an ensemble of robust density models, and
            "reconstruction" the network's `loss`. "auto" is the first, unless `loss` is a function.
        loss: "mse" or "mae" on scaled values, or `loss(X, reconstruction)` in the original units.
            It returns a value per cell (fastest to train), a value per row, or a scalar. The rows
            that it is called with need not be rows of the table.
        activation, output_activation: "sigmoid", "tanh", "relu", "step" or "linear".
        optimizer: "ga", "es", or a configured `GA` or `ES`. "auto" is node perturbation with Adam.
        generations: the maximum per layer. None means no limit if there is a time budget, and
            otherwise 10,000 with early stopping and 2,000 without.
        time_budget: seconds for training all layers, excluding imputation and scoring.
        early_stopping: stop when the loss on a 10% validation split stalls, and regularise. If
            False, the training rows are fitted as closely as possible.
        init_range: a GA's or ES's initial weights are uniform within ± this. None is 5 for a GA,
            which needs diversity, and 0.5 for an ES, which large weights would saturate.
        batch_size: rows per generation of the default optimiser.
        warm_start: whether `fit` continues from the current weights and scaling.
        n_jobs: the maximum number of threads; None is all cores. Results do not depend on it.
        run_dir: a directory for checkpoints. The same call resumes from it.
        random_state: the seed; None draws one.
        verbose: 1 shows a progress bar.

    Attributes:
        history_: the training and validation loss at each evaluation.
        n_evaluations_: the number of networks evaluated, each on one batch.
        columns_: each column's type, and the reason if it was dropped.
        anomaly_score_: "population" or "reconstruction".
        offset_: the value of `score_samples` below which a row is an anomaly.

    Examples:
        >>> import evofit as ef
        >>> from sklearn.datasets import load_iris
        >>> flowers = load_iris(as_frame=True).data
        >>> flowers.loc[7, "petal width (cm)"] = 2.4
        >>> model = ef.Autoencoder(2, generations=100, random_state=0).fit(flowers)
        >>> int(model.score_samples(flowers).argmin())
        7
        >>> model.explain(flowers.loc[[7]], top=1)["column"].item()
        'petal width (cm)'
    """

    def __init__(
        self,
        n_hidden: float | Sequence[float] = 0.5,
        *,
        column_types: Mapping[Any, str] | None = None,
        contamination: str | float = "auto",
        anomaly_score: str = "auto",
        loss: Loss = "mse",
        activation: str = "sigmoid",
        output_activation: str = "sigmoid",
        optimizer: str | GA | ES = "auto",
        generations: int | None = None,
        time_budget: float | None = None,
        early_stopping: bool = True,
        init_range: float | None = None,
        batch_size: int = 128,
        warm_start: bool = False,
        n_jobs: int | None = None,
        run_dir: PathLike | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_hidden = n_hidden
        self.column_types = column_types
        self.contamination = contamination
        self.anomaly_score = anomaly_score
        self.loss = loss
        self.activation = activation
        self.output_activation = output_activation
        self.optimizer = optimizer
        self.generations = generations
        self.time_budget = time_budget
        self.early_stopping = early_stopping
        self.init_range = init_range
        self.batch_size = batch_size
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.run_dir = run_dir
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to a table, which may contain anomalies and missing values.

        Args:
            X: an array, or a pandas, polars or Arrow table with columns of any type.
            y: ignored.

        Examples:
            >>> import evofit as ef
            >>> from sklearn.datasets import load_iris
            >>> ef.Autoencoder(2, generations=50).fit(load_iris().data).n_features_in_
            4
        """
        self._check_scoring_params()
        initial_layers = self.layers_ if self.warm_start and hasattr(self, "layers_") else []
        inputs = self.inputs_ if initial_layers else fit_input_encoder(X, self.column_types)
        with RunDirectory(self.run_dir, "autoencoder") as run_directory:
            stored = run_directory.stored_settings
            # A resumed run keeps the features and the layer sizes that it began with.
            is_bounded = not stored or "bounded" in stored
            inputs = inputs.drop_identifiers() if is_bounded else inputs
            matrix = inputs.transform(X)
            specs = self._resolve_layer_specs(matrix.shape[1], initial_layers, is_bounded)
            seed = stored.get("seed") if self.random_state is None else self.random_state
            config = self._make_config(resolve_seed(seed))
            _check_training_memory(matrix, specs[0][0], config)
            if matrix.shape[1] > len(inputs.codecs) and not callable(self.loss):
                config.min_delta = _ONE_HOT_MIN_DELTA
            # A run that was begun without column types keeps its reconstruction score.
            is_typed = not stored or "types" in stored
            types = [column["type"] for column in inputs.summarize_columns()]
            run_directory.begin_run(
                {name: describe_value(getattr(self, name)) for name in _RUN_PARAMETERS}
                | ({"types": types} if is_typed else {})
                | ({"bounded": True} if is_bounded else {})
                | {"layers": specs, "seed": config.seed}
                | {"data": run_directory.path and compute_fingerprint(matrix)}
            )
            density = DensityModels(matrix, inputs.feature_kinds, config.seed)
            rows = density.impute_rows(matrix)
            layers, reason = self._train_network(rows, specs, initial_layers, config, run_directory)
            default = "population" if is_typed and not callable(self.loss) else "reconstruction"
            score = default if self.anomaly_score == "auto" else self.anomaly_score
            self._set_fitted_state(inputs, layers, run_directory.records, density, score)
            if self.contamination != "auto":
                scores = self._make_scorer().compute_scores(rows, np.isnan(matrix))
                self._threshold = add_rounding_margin(
                    np.quantile(scores, 1 - float(self.contamination))
                )
            if run_directory.path is not None:
                self.save(run_directory.path / "model.evofit")
        warn_if_interrupted(reason)
        return self

    def _train_network(
        self,
        rows: Array,
        specs: list[tuple[int, str, str]],
        initial_layers: list[Layer],
        config: TrainingConfig,
        directory: RunDirectory,
    ) -> tuple[list[Layer], str]:
        """Return the trained layers, and the reason for an interruption or ""."""
        budget = Budget(config.generations, self.time_budget)
        from evofit.autoencoder.trainers.loop import train_layers

        def get_record() -> dict[str, Any]:
            return {"generation": 0, "loss": math.nan} | directory.records.get_latest_record("loss")

        def format_status() -> str:
            return "generation {generation}, loss {loss:.5g}".format_map(get_record())

        with (
            InterruptHandler() as handler,
            limit_blas_threads(),
            show_progress(self.verbose, budget, lambda: get_record()["generation"], format_status),
        ):
            layers = train_layers(rows, specs, initial_layers, config, budget, directory, handler)
        return layers, handler.stop_reason or ""

    def _resolve_layer_specs(
        self, width: int, initial: list[Layer], is_bounded: bool
    ) -> list[tuple[int, str, str]]:
        """Return (n_hidden, activation, output_activation) per layer, for `width` features."""
        check_name("activation", self.activation, ACTIVATIONS)
        check_name("output_activation", self.output_activation, ACTIVATIONS)
        specs = []
        for size in np.ravel(np.array(self.n_hidden, object)).tolist() or [None]:
            if isinstance(size, Real) and not isinstance(size, Integral) and 0 < float(size) <= 1:
                size = math.ceil(round(float(size) * width, 9))
                size = (
                    min(size, max(_MAX_WEIGHTS // width, _MIN_WIDE_UNITS)) if is_bounded else size
                )
            check_count("n_hidden (unless it is a fraction up to 1.0)", size)
            specs.append((width := int(size), self.activation, self.output_activation))
        previous = [(each.n_hidden, each.activation, each.output_activation) for each in initial]
        if initial and specs != previous:
            raise EvofitError(f"warm_start needs the fitted layers {previous}; got {specs}.")
        if initial and self.run_dir is not None:
            raise EvofitError("warm_start cannot be combined with run_dir, which resumes itself.")
        return specs

    def _make_config(self, seed: int) -> TrainingConfig:
        from evofit.autoencoder.trainers.loop import TrainingConfig

        self._check_loss()
        if not isinstance(self.optimizer, GA | ES):
            check_name("autoencoder optimizer", self.optimizer, _OPTIMIZERS)
        check_count("generations", self.generations, optional=True)
        check_count("batch_size", self.batch_size)
        check_positive("time_budget", self.time_budget, optional=True)
        check_positive("init_range", self.init_range, optional=True)
        optimizer = self.optimizer
        algorithm = _OPTIMIZERS[optimizer] if isinstance(optimizer, str) else optimizer
        default_generations = None if self.time_budget else 10_000 if self.early_stopping else 2000
        return TrainingConfig(
            self.loss,
            algorithm,
            self.generations or default_generations,
            self.early_stopping,
            self.init_range or (5.0 if isinstance(algorithm, GA) else 0.5),
            self.batch_size,
            seed,
            resolve_n_jobs(self.n_jobs),
        )

    def _check_scoring_params(self) -> None:
        check_name("anomaly_score", self.anomaly_score, _ANOMALY_SCORES)
        value = self.contamination
        if value != "auto" and not (isinstance(value, Real) and 0 < float(value) <= 0.5):
            raise EvofitError(f"contamination must be 'auto' or in (0, 0.5]; got {value!r}.")

    def _set_fitted_state(
        self,
        inputs: InputEncoder,
        layers: list[Layer],
        records: RunRecords,
        density: DensityModels | None,
        score: str,
    ) -> None:
        self.layers_, self.records_, self.anomaly_score_ = layers, records, score
        self.inputs_, self._density = inputs, density
        self._threshold = None
        self.columns_ = pd.DataFrame(inputs.summarize_columns())
        self.__dict__.pop("feature_names_in_", None)
        if inputs.has_names:
            self.feature_names_in_ = np.array(inputs.names, object)
        self._n_features_out = layers[-1].n_hidden
        self.n_features_in_ = len(inputs.names)
        # A resumed run repeats the evaluations since its last checkpoint.
        history = pd.DataFrame(records.select_records("loss")).drop(columns="kind")
        self.history_ = history.drop_duplicates(
            ["layer", "generation"], keep="last", ignore_index=True
        )
        self.n_evaluations_ = int(self.history_.groupby("layer")["evaluations"].max().sum())

    def save(self, path: PathLike) -> None:
        """Write the model as one file, atomically. `evofit.load` reads it.

        Args:
            path: the file to write.

        Examples:
            >>> import evofit as ef
            >>> from sklearn.datasets import load_iris
            >>> ef.Autoencoder(2, generations=50).fit(load_iris().data).save("iris.evofit")
            >>> ef.load("iris.evofit").n_hidden
            2
        """
        check_is_fitted(self)
        records = self.records_
        content = {
            "class": "Autoencoder",
            "params": {"loss": UNSAVED_LOSS} | serialize_params(self.get_params(deep=False)),
            "column_types": list((self.column_types or {}).items()),
            "inputs": self.inputs_.to_data(),
            "layers": [serialize_fields(layer) for layer in self.layers_],
            "norms": self._density and self._density.to_data(),
            "anomaly_score": self.anomaly_score_,
            "cutoff": self._threshold,
            "records": {
                "job": records.job,
                "settings": records.settings,
                "journal": records.journal,
            },
        }
        write_archive(path, content)

    @classmethod
    def from_data(cls, content: dict[str, Any], trusted: Sequence[str]) -> Self:
        """Return the model that `save` stored as `content`, for `evofit.load`."""
        loaded = cls(**content["params"] | {"column_types": dict(content["column_types"]) or None})
        loaded._set_fitted_state(
            deserialize_input_encoder(content["inputs"]),
            [deserialize_fields(Layer, layer) for layer in content["layers"]],
            RunRecords(*(content["records"][key] for key in ("job", "settings", "journal"))),
            content["norms"] and DensityModels.from_data(content["norms"]),
            content["anomaly_score"],
        )
        loaded._threshold = content["cutoff"]
        return loaded

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "layers_")

    def _repr_html_inner(self) -> str:
        diagram = str(super()._repr_html_inner())
        if not hasattr(self, "layers_"):
            return diagram
        sizes = [len(self.layers_[0].input_min), *(layer.n_hidden for layer in self.layers_)]
        loss, generation = self.history_.iloc[-1][["loss", "generation"]]
        text = f"training loss {loss:.4g} after {generation:.0f} generations"
        return f"{diagram}<p>{' → '.join(map(str, sizes))}; {text}.</p>"


def _check_training_memory(matrix: Array, n_hidden: int, config: TrainingConfig) -> None:
    """A population holds over a hundred genomes, and node perturbation about fifteen."""
    weight_bytes = 900 if config.algorithm else 120
    table_bytes = (13 if has_missing_values(matrix) else 4) * matrix.size
    check_memory(table_bytes + weight_bytes * matrix.shape[1] * n_hidden, "This autoencoder")
