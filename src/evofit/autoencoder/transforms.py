"""The transformer methods of a fitted `Autoencoder`: encode, decode and impute."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted

from evofit.autoencoder import network
from evofit.autoencoder.density.index_features import IndexFeatures
from evofit.autoencoder.density.models import DensityModels, has_missing_values
from evofit.autoencoder.inputs import InputEncoder
from evofit.autoencoder.network import ELEMENTWISE_LOSSES, Layer, Loss, map_row_blocks
from evofit.autoencoder.scoring import ReconstructionScorer
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError, check_name

UNSAVED_LOSS = "custom"


class CodecMixin(ClassNamePrefixFeaturesOutMixin, TransformerMixin):  # type: ignore[misc]
    """`inputs_` maps a table to features, `_density` imputes them, and `layers_` encode them.

    `_density` is None for a stored model that has no density models.
    """

    loss: Loss
    inputs_: InputEncoder
    layers_: list[Layer]
    _density: DensityModels | None

    def transform(self, X: Any) -> Array:
        """Return the codes, of shape (n_rows, n_hidden). Missing values are imputed first.

        Args:
            X: a table with the columns that the model uses.

        Examples:
            >>> import evofit as ef
            >>> from sklearn.datasets import load_iris
            >>> X = load_iris(as_frame=True).data
            >>> model = ef.Autoencoder(2, generations=50, random_state=0).fit(X)
            >>> model.transform(X).shape
            (150, 2)
        """
        check_is_fitted(self)
        return self._compute_codes(self._impute_matrix(self.inputs_.transform(X)))

    def inverse_transform(self, X: Any) -> Any:
        """Return the rows that codes represent, in the original columns and units.

        The result is an array if the model was fitted on an all-numeric table. Otherwise it is a
        DataFrame, in which free text and dropped columns are empty.

        Args:
            X: codes, as `transform` returns them.

        Examples:
            >>> import evofit as ef
            >>> from sklearn.datasets import load_iris
            >>> X = load_iris(as_frame=True).data
            >>> model = ef.Autoencoder(2, generations=50, random_state=0).fit(X)
            >>> model.inverse_transform(model.transform(X)).shape
            (150, 4)
        """
        check_is_fitted(self)
        codes, width = check_array(X), self.layers_[-1].n_hidden
        if codes.shape[1] != width:
            raise EvofitError(f"X must have {width} columns of codes; got {codes.shape[1]}.")
        matrix = map_row_blocks(partial(network.apply_decoders, self.layers_), codes)
        rows = self.inputs_.inverse_transform(matrix)
        if isinstance(X, pd.DataFrame) and isinstance(rows, pd.DataFrame):
            rows.index = X.index
        return rows

    def fill(self, X: Any) -> Any:
        """Return a copy of `X` with its missing values imputed and all other values unchanged.

        Identifiers, free text and dropped columns are not imputed. Text that cannot be parsed,
        such as "<0.5" among numbers, is kept.

        Args:
            X: an array, which gives an array, or any other table, which gives a DataFrame.

        Examples:
            >>> import evofit as ef
            >>> from sklearn.datasets import load_iris
            >>> X = load_iris(as_frame=True).data
            >>> model = ef.Autoencoder(2, generations=50, random_state=0).fit(X)
            >>> X.loc[0, "petal length (cm)"] = None  # it was 1.4
            >>> float(model.fill(X).loc[0, "petal length (cm)"].round(1))
            1.5
        """
        rows, missing = self._prepare_rows(X)
        filled = self.inputs_.fill_missing_cells(X, rows, missing)
        return filled.to_numpy() if isinstance(X, np.ndarray) else filled

    def reconstruction_error(self, X: Any) -> Array:
        """Return the network's `loss` on each row, of shape (n_rows,).

        Args:
            X: a table with the columns that the model uses.

        Examples:
            >>> import evofit as ef
            >>> from sklearn.datasets import load_iris
            >>> X = load_iris(as_frame=True).data
            >>> model = ef.Autoencoder(2, generations=50, random_state=0).fit(X)
            >>> model.reconstruction_error(X).shape
            (150,)
        """
        rows, missing = self._prepare_rows(X)
        return self._make_reconstruction_scorer().compute_scores(rows, missing)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the negated mean reconstruction error, for model selection.

        Args:
            X: a table with the columns that the model uses.
            y: ignored.

        Examples:
            >>> import evofit as ef
            >>> from sklearn.datasets import load_iris
            >>> X = load_iris(as_frame=True).data
            >>> model = ef.Autoencoder(2, generations=50, random_state=0).fit(X)
            >>> -0.05 < model.score(X) < 0
            True
        """
        return -float(self.reconstruction_error(X).mean())

    def _compute_codes(self, rows: Array) -> Array:
        return map_row_blocks(partial(network.apply_encoders, self.layers_), rows)

    def _impute_matrix(self, matrix: Array) -> Array:
        if self._density is not None:
            return self._density.impute_rows(matrix)
        if has_missing_values(matrix):
            name = self.inputs_.names[np.isnan(matrix).any(axis=0).argmax()]
            raise EvofitError(
                f"Column {name!r} has a missing value, and this stored model has no imputer. "
                "Fit it again, or drop the rows with missing values."
            )
        return matrix

    def _prepare_rows(self, X: Any) -> tuple[Array, Array]:
        """Return the imputed feature matrix and its missing value mask."""
        check_is_fitted(self)
        matrix = self.inputs_.transform(X)
        return self._impute_matrix(matrix), np.isnan(matrix)

    def _make_reconstruction_scorer(
        self, index: IndexFeatures | None = None
    ) -> ReconstructionScorer:
        self._check_loss()
        index = index or IndexFeatures.make_empty(len(self.layers_[0].input_min))
        return ReconstructionScorer(self.layers_, self.loss, index)

    def _check_loss(self) -> None:
        if self.loss == UNSAVED_LOSS:
            raise EvofitError("A custom loss is not saved. Pass it to set_params(loss=...).")
        if not callable(self.loss):
            check_name("loss", self.loss, ELEMENTWISE_LOSSES)
