"""One `Model` per target, behind `Model`'s interface. Shapes follow scikit-learn's."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from evofit.ensemble.model import CachedTable, Model
from evofit.tables.encoder import TableEncoder
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError

_SHARED_KEY = "$shared"


@contextmanager
def prefix_target_errors(target_name: str) -> Iterator[None]:
    """Add the target's name to the message of any `EvofitError` raised in the block."""
    try:
        yield
    except EvofitError as error:
        error.args = (f"Target {target_name!r}: {error}",)
        raise


@dataclass
class MultiOutputModel:
    """`models` are by target name, in the order of the columns of `y`."""

    models: dict[str, Model]

    @property
    def encoder(self) -> TableEncoder:
        """The encoder that most targets share."""
        encoders = [model.encoder for model in self.models.values()]
        counts = Counter(map(id, encoders))
        return max(encoders, key=lambda encoder: counts[id(encoder)])

    @property
    def threshold(self) -> list[float | None]:
        return [model.threshold for model in self.models.values()]

    def set_threshold(self, threshold: Any) -> None:
        """Set one value for every binary target, or a list in which None keeps a target's value."""
        if not np.ndim(threshold):
            if all(each is None for each in self.threshold):
                raise EvofitError("threshold requires two classes; no target has two.")
            threshold = [None if each is None else threshold for each in self.threshold]
        if len(threshold) != len(self.models):
            raise EvofitError(
                f"threshold must be one number, or one for each of the {len(self.models)} "
                f"targets; got {len(threshold)}."
            )
        for model, value in zip(self.models.values(), threshold, strict=True):
            if value is not None:
                model.set_threshold(value)

    def map_targets[T, R](
        self, function: Callable[[Model, Any], T], X: Any, combine: Callable[[dict[str, T]], R]
    ) -> R:
        """Return `combine` of each `function(model, X)`, by target name."""
        results = {}
        for name, model in self.models.items():
            with prefix_target_errors(name):
                results[name] = function(model, X)
        return combine(results)

    def predict(self, X: Any, thread_count: int, caller_name: str = "the model") -> Array:
        """Return (rows, targets) values or labels."""
        X = CachedTable.from_rows(X, self.encoder, caller_name)
        return self.map_targets(lambda model, X: model.predict(X, thread_count), X, _stack_columns)

    def predict_outputs(self, X: Any, thread_count: int, caller_name: str) -> list[Array]:
        X = CachedTable.from_rows(X, self.encoder, caller_name)
        return [model.predict_outputs(X, thread_count) for model in self.models.values()]

    def decide(self, probabilities: Any) -> Array:
        pairs = zip(self.models.items(), probabilities, strict=True)
        return _stack_columns({name: model.decide(each) for (name, model), each in pairs})

    def to_data(self) -> dict[str, Any]:
        """Store shared arrays and encoders once. "encoder_of" is the target that stores one."""
        encoder_ids = [id(model.encoder) for model in self.models.values()]
        arrays: dict[int, tuple[int, Array]] = {}

        def replace_array(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return value
            return {_SHARED_KEY: arrays.setdefault(id(value), (len(arrays), value))[0]}

        targets = []
        for index, model in enumerate(self.models.values()):
            data, owner = model.to_data(), encoder_ids.index(encoder_ids[index])
            data["parts"] = _map_leaves(replace_array, data["parts"])
            if owner < index:
                del data["encoder"]
            targets.append({"model": data, "encoder_of": owner})
        return {"targets": targets, "arrays": [array for _, array in arrays.values()]}

    @classmethod
    def from_data(
        cls, data: dict[str, Any], target_names: Sequence[str], trusted: Sequence[str]
    ) -> MultiOutputModel:
        def restore_array(value: Any) -> Any:
            return data["arrays"][value[_SHARED_KEY]] if isinstance(value, dict) else value

        models: list[Model] = []
        for target in data["targets"]:
            encoder = data["targets"][target["encoder_of"]]["model"]["encoder"]
            members = _map_leaves(restore_array, target["model"]["parts"])
            restored = target["model"] | {"encoder": encoder, "parts": members}
            models.append(Model.from_data(restored, trusted))
            models[-1].encoder = models[target["encoder_of"]].encoder
        return cls(dict(zip(target_names, models, strict=True)))


def _stack_columns(columns: dict[str, Array]) -> Array:
    """Return (rows, targets). Labels of different types keep their types, in an object array."""
    kinds = {column.dtype.kind for column in columns.values()}
    is_uniform = len(kinds) == 1 or kinds <= set("if")
    return np.column_stack([x if is_uniform else x.astype(object) for x in columns.values()])


def _map_leaves(function: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, list | tuple):
        return [_map_leaves(function, item) for item in data]
    if isinstance(data, dict) and data.keys() != {_SHARED_KEY}:
        return {key: _map_leaves(function, item) for key, item in data.items()}
    return function(data)
