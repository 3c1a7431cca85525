"""The learner interface, and the data that a learner receives."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from evofit.features.generator import FeatureBatch
from evofit.learners.early_stopping import EarlyStopping
from evofit.objectives.losses import Objective
from evofit.onnx_export import NotExportableError, Tensor
from evofit.preprocessing.neighbors import NeighborFeatures
from evofit.space import Params
from evofit.tables.encoded import FeatureSpec
from evofit.utils.arrays import Array, Rng

type State = dict[str, Any]  # a fitted model, as JSON values and arrays
type Predictor = Callable[[Any], Array]

PREPROCESSING_PREFIX = "prep."  # no estimator's parameter name has a dot


class FoldShape(NamedTuple):
    """The size and type of one fold, before preprocessing."""

    row_count: int
    validation_row_count: int
    numeric_count: int
    categorical_count: int
    one_hot_count: int  # columns that one-hot encoding produces
    n_classes: int  # 0 for regression
    target_skewness: float | None  # None if the target must not be transformed
    irls_iterations: int = 1  # least-squares solves that the loss needs
    continuous_count: int = 0  # numeric features with fractional values
    is_temporal: bool = False  # whether validation rows are later than training rows
    has_identity_link: bool = False  # whether predictions can be summed
    ngram_count: int = 0  # total width of the text matrices
    text_entries_per_row: float = 0.0  # stored entries of those matrices
    trend_kinds: tuple[str, ...] = ()  # "additive" or "multiplicative", if time can be modeled
    is_monotonic: bool = False  # whether the model has monotonic constraints

    @property
    def output_count(self) -> int:
        return self.n_classes if self.n_classes > 2 else 1

    def estimate_feature_count(self, params: Params) -> float:
        """Return the approximate number of features after preprocessing."""
        count = min(self.numeric_count, params.get("prep.columns", math.inf))
        derived = params.get("prep.derived", "none")
        count += min(count, 16) + 16 if derived == "rotated" else 12 * (derived != "none")
        if params.get("prep.categories") == "target":
            return float(count + (1 + min(self.output_count, 32)) * self.categorical_count)
        return float(count + self.one_hot_count)


class PortfolioConfig:
    """A config of the initial population. Those of all learners run in order of `priority`."""

    def __init__(self, priority: float, params: Params | None = None, **preprocessing: Any) -> None:
        prefixed = {PREPROCESSING_PREFIX + name: value for name, value in preprocessing.items()}
        self.priority, self.params = priority, (params or {}) | prefixed


class SparseRows(NamedTuple):
    """`numeric` is preprocessed. The texts and category codes of `rows` are not."""

    numeric: Array
    rows: FeatureBatch


@dataclass
class Fold:
    """Finite float32 features, of which the first `numeric_count` are not 0/1 indicators.

    Attributes:
        objective: the training objective. `y`, `targets` and `y_valid` are on its scale.
        weights: the user's `sample_weights` times the objective's loss weights.
    """

    X: Any
    y: Array
    targets: Array
    weights: Array
    sample_weights: Array
    X_valid: Any
    y_valid: Array
    numeric_count: int
    fields: list[FeatureSpec]
    shape: FoldShape
    objective: Objective
    early_stopping: EarlyStopping
    rng: Rng
    planned_seconds: float  # the time that the fit should take
    deadline: float  # on the clock of `time.monotonic`
    monotonic_signs: dict[int, int] = field(default_factory=dict)  # by column of `X`
    cache: dict[str, Any] = field(default_factory=dict)  # shared by all fits on these inputs

    @property
    def is_past_deadline(self) -> bool:
        return time.monotonic() > self.deadline

    @property
    def baseline(self) -> Array:
        return self.objective.compute_baseline(self.y, self.weights)

    def list_monotonic_signs(self) -> list[int]:
        return [self.monotonic_signs.get(j, 0) for j in range(self.X.shape[1])]

    def draw_seed(self) -> int:
        return int(self.rng.integers(2**31 - 1))


class Learner(ABC):
    name: str
    libraries: tuple[str, ...] = ()  # slow imports, which are excluded from the fit time
    startup_seconds = 0.0  # for imports and compilation, when nothing is cached
    is_default = True  # otherwise it runs only if `learners` names it
    is_optional = False  # whether its first library is an extra with the learner's name
    input_kind = "matrix"  # or "frame" (raw cells), "sparse" (`SparseRows`) or "binned"
    needs_scaling = False
    extrapolates = False  # whether it receives values far outside the training range
    is_piecewise_constant = False  # if so, it may gain from a linear initial fit
    min_row_fraction = 0.1  # the smallest subsample on which it is worth fitting
    stopping_tolerance = 0.0  # see `EarlyStopping`

    @abstractmethod
    def get_search_space(self, shape: FoldShape) -> dict[str, Any]:
        """Return its hyperparameters. Those of the preprocessing are added to them."""

    @abstractmethod
    def get_portfolio(self, shape: FoldShape) -> list[PortfolioConfig]:
        """Return its initial configs; see `portfolio.py`."""

    @abstractmethod
    def estimate_min_seconds(self, params: Params, shape: FoldShape) -> float:
        """Estimate its fastest useful fit on one core; see `cost_model.py`."""

    @abstractmethod
    def fit(self, params: Params, fold: Fold) -> State:
        """Train for `fold.objective`, and report validation predictions to early stopping."""

    @abstractmethod
    def make_predictor(self, state: State) -> Predictor:
        """Return a function from features to (rows, 1) values or (rows, classes) probabilities."""

    def report_final_state(self, state: State, fold: Fold) -> State:
        """Report the validation predictions of a model that is fitted in one step."""
        fold.early_stopping.report_step(1, self.make_predictor(state)(fold.X_valid))
        return state

    def supports_constraints(self, objective: Objective) -> bool:
        """Return whether its predictions follow `fold.monotonic_signs` for all inputs."""
        return False

    def is_applicable(self, shape: FoldShape) -> bool:
        """Return whether it can complement the other learners on such a table."""
        return True

    def export(self, state: State, X: Tensor) -> Tensor:
        """Return the ONNX equivalent of `make_predictor`."""
        raise NotExportableError.from_component(f"The learner {self.name!r}")

    @property
    def is_exportable(self) -> bool:
        return type(self).export is not Learner.export

    @property
    def is_installed(self) -> bool:
        return not self.is_optional or find_spec(self.libraries[0]) is not None

    def import_libraries(self) -> None:
        for library in self.libraries:
            import_module(library)

    def estimate_max_rows(self, params: Params, shape: FoldShape, seconds: float) -> int:
        """Return the number of training rows that it can fit within `seconds`."""
        per_row = 2e-8 * (shape.numeric_count + shape.estimate_feature_count(params))
        if params.get("prep.derived") in ("neighbours", "plane"):
            per_row += NeighborFeatures.fit_seconds_per_row
        while (n := shape.row_count) > 300:
            if per_row * n + self.estimate_min_seconds(params, shape) <= seconds:
                break
            shape = shape._replace(row_count=int(n * 0.85))
        return n
