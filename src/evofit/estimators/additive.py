"""The public view of a model that was fitted with `additive=True`."""

from typing import Any

import pandas as pd

from evofit.ensemble.model import Model
from evofit.estimators.mixins import FittedModelMixin, Tables, join_tables
from evofit.inspection.shape_functions import ShapeFunctions, is_additive
from evofit.tables.frames import to_frame
from evofit.utils.errors import EvofitError


class NotAdditiveError(EvofitError, AttributeError):
    """It is an AttributeError so that `hasattr(model, "shape_functions_")` works."""


class ShapeFunctionMixin(FittedModelMixin):
    additive: bool

    @property
    def shape_functions_(self) -> pd.DataFrame:
        """With `additive=True`, the whole model: each term's `contribution` by value or range.

        A prediction is the inverse of `attrs["link"]` at the sum of one row of each term.
        """
        combined = self._get_model()
        frames = [self._get_shape_functions(model).build_frame() for model, _ in self._targets]
        if isinstance(combined, Model):
            return frames[0]
        by_target = dict(zip(combined.models, frames, strict=True))
        frame = pd.concat(by_target, names=["target"]).reset_index(level=0).reset_index(drop=True)
        frame.attrs = {target: each.attrs for target, each in by_target.items()}
        return frame

    def transform_features(self, X: Any, *, tables: Tables = None) -> pd.DataFrame:
        """Return the features by which `shape_functions_` is looked up, generated ones included.

        Args:
            X: a table with the columns seen at `fit`.
            tables: the current related tables by name, for a model with `relations`.

        Example:
            >>> model = model.set_params(additive=True).fit(X[:300], y[:300])
            >>> set(model.transform_features(X[300:])) == set(model.shape_functions_["feature"][1:])
            True
        """

        def transform_target(model: Model, X: Any) -> pd.DataFrame:
            values = model.encode_table(X, type(self).__name__).table.values
            features = self._get_shape_functions(model).compute_features(values)
            return features.set_axis(to_frame(X).index)

        X = join_tables(self, X, tables)
        return self._map_targets(transform_target, X, lambda frames: pd.concat(frames, axis=1))

    def _get_shape_functions(self, model: Model) -> ShapeFunctions:
        if not (is_additive(model) or (self.additive and not model.members)):
            raise NotAdditiveError("Shape functions need a model fitted with additive=True.")
        return ShapeFunctions(model)
