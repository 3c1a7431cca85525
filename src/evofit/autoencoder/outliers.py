"""The outlier detector methods of a fitted `Autoencoder`, and its ONNX export."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import OutlierMixin
from sklearn.utils.validation import check_is_fitted

from evofit.autoencoder.network import ELEMENTWISE_LOSSES, export_layers
from evofit.autoencoder.scoring import DensityScorer, Scorer
from evofit.autoencoder.transforms import CodecMixin
from evofit.onnx_export import NotExportableError, Tensor, hstack, where
from evofit.onnx_export.writing import OnnxExport
from evofit.storage.files import PathLike
from evofit.tables.frames import to_frame
from evofit.tables.onnx_inputs import generate_sample_inputs, make_graph_inputs, make_sample_frame
from evofit.utils.arrays import Array
from evofit.utils.concurrency import resolve_n_jobs
from evofit.utils.errors import EvofitError, check_count


class NoThresholdError(EvofitError, AttributeError):
    """Also an AttributeError, so that `hasattr(model, "offset_")` returns False."""


class AnomalyDetectionMixin(CodecMixin, OutlierMixin):  # type: ignore[misc]
    """`_threshold` is the score quantile for a numeric `contamination`, and otherwise None."""

    n_jobs: int | None
    verbose: int
    anomaly_score_: str
    _threshold: float | None

    def score_samples(self, X: Any) -> Array:
        """Return each row's negated anomaly score, so that higher is more normal.

        Args:
            X: a table with the columns that the model uses.

        Examples:
            >>> import evofit as ef
            >>> from sklearn.datasets import load_iris
            >>> X = load_iris(as_frame=True).data
            >>> X.loc[7, "petal width (cm)"] = 2.4
            >>> model = ef.Autoencoder(2, generations=50, random_state=0).fit(X)
            >>> int(model.score_samples(X).argmin())
            7
        """
        rows, missing = self._prepare_rows(X)
        return -self._make_scorer().compute_scores(rows, missing)

    @property
    def offset_(self) -> float:
        """The value of `score_samples` below which a row is an anomaly."""
        check_is_fitted(self)
        if self._threshold is not None:
            return -self._threshold
        if self.anomaly_score_ == "population" and self._density is not None:
            return -self._density.threshold
        raise NoThresholdError(
            "anomaly_score='reconstruction' has no automatic threshold. Fit with the expected "
            "fraction of anomalies, such as contamination=0.01."
        )

    def decision_function(self, X: Any) -> Array:
        """Return `score_samples` minus `offset_`, which is negative for an anomaly.

        Args:
            X: a table with the columns that the model uses.

        Examples:
            >>> import evofit as ef
            >>> from sklearn.datasets import load_iris
            >>> X = load_iris(as_frame=True).data
            >>> X.loc[7, "petal width (cm)"] = 2.4
            >>> model = ef.Autoencoder(2, generations=50, random_state=0).fit(X)
            >>> (model.decision_function(X.loc[[6, 7]]) < 0).tolist()
            [False, True]
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Array:
        """Return -1 for each anomalous row, and 1 for each other row.

        Args:
            X: a table with the columns that the model uses.

        Examples:
            >>> import evofit as ef
            >>> from sklearn.datasets import load_iris
            >>> X = load_iris(as_frame=True).data
            >>> X.loc[7, "petal width (cm)"] = 2.4
            >>> model = ef.Autoencoder(2, generations=50, random_state=0).fit(X)
            >>> model.predict(X.loc[[6, 7]]).tolist()
            [1, -1]
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    def assess(self, X: Any) -> pd.DataFrame:
        """Return the codes, the errors and the anomaly scores of each row, in one pass.

        The columns are `code_0` onwards, `reconstruction_error`, `anomaly_score` and `anomaly`
        (1 or 0). The last two are omitted if the model has no threshold.

        Args:
            X: a table with the columns that the model uses. The result has its index.

        Examples:
            >>> import evofit as ef
            >>> from sklearn.datasets import load_iris
            >>> X = load_iris(as_frame=True).data
            >>> X.loc[7, "petal width (cm)"] = 2.4
            >>> model = ef.Autoencoder(2, generations=50, random_state=0).fit(X)
            >>> model.assess(X).columns.tolist()
            ['code_0', 'code_1', 'reconstruction_error', 'anomaly_score', 'anomaly']
        """
        rows, missing = self._prepare_rows(X)
        result = pd.DataFrame(self._compute_codes(rows), to_frame(X).index).add_prefix("code_")
        result["reconstruction_error"] = self._make_reconstruction_scorer().compute_scores(
            rows, missing
        )
        if hasattr(self, "offset_"):
            result["anomaly_score"] = scores = self._make_scorer().compute_scores(rows, missing)
            result["anomaly"] = (scores > -self.offset_).astype(int)
        return result

    def explain(self, X: Any, top: int | None = None) -> pd.DataFrame:
        """Return each column's contribution to each row's anomaly score.

        Args:
            X: the rows to explain. The result has their index.
            top: None returns shape (n_rows, n_columns), and each row sums to its anomaly score.
                An integer returns that many lines per row, in descending order: the `column`,
                its contribution (`part`), its `value`, and the value that is `expected` given the
                rest of the row.

        Examples:
            >>> import evofit as ef
            >>> from sklearn.datasets import load_iris
            >>> X = load_iris(as_frame=True).data
            >>> X.loc[7, "petal width (cm)"] = 2.4
            >>> model = ef.Autoencoder(2, generations=50, random_state=0).fit(X)
            >>> model.explain(X).loc[7].idxmax()
            'petal width (cm)'
            >>> model.explain(X.loc[[7]], top=1)[["value", "expected"]].round(1)
               value  expected
            7    2.4       0.3
        """
        check_count("top", top, optional=True)
        rows, missing = self._prepare_rows(X)
        if top is not None:
            return self._make_scorer().list_reasons(self.inputs_, X, rows, missing, top)
        contributions = self._make_scorer().compute_contributions(self.inputs_, rows, missing)
        return pd.DataFrame(contributions, to_frame(X).index, self.inputs_.names)

    def to_onnx(self, path: PathLike) -> None:
        """Write the model as one ONNX file, after checking that it gives the same outputs.

        The file has an input for each used column, by name: doubles (NaN if missing), strings (""
        if missing), or dates as seconds since 1970. Its outputs are `codes`,
        `reconstruction_error` and, if the model has a threshold, `anomaly_score` and `prediction`.
        It needs the `onnx` extra.

        Args:
            path: the file to write.

        Examples:
            >>> import evofit as ef, onnxruntime, tempfile
            >>> from sklearn.datasets import load_iris
            >>> X = load_iris(as_frame=True).data
            >>> model = ef.Autoencoder(2, generations=50, random_state=0).fit(X)
            >>> model.to_onnx(path := tempfile.mkdtemp() + "/model.onnx")
            >>> session = onnxruntime.InferenceSession(path)
            >>> session.run(["codes"], {name: X[name].to_numpy() for name in X})[0].shape
            (150, 2)
        """
        check_is_fitted(self)
        self._build_export().write(path, self.verbose)

    def _make_scorer(self) -> Scorer:
        if self.anomaly_score_ == "population" and self._density is not None:
            return DensityScorer(self._density, resolve_n_jobs(self.n_jobs))
        index = self._density.index_features if self._density else None
        return self._make_reconstruction_scorer(index)

    def _build_export(self) -> OnnxExport:
        """Return the graph from raw columns to the outputs of `assess`, with its check data."""
        if self.loss not in list(ELEMENTWISE_LOSSES):
            remedy = 'Fit with loss="mse" or "mae".'
            raise NotExportableError.from_component("A custom loss function", remedy)
        encoder, density = self.inputs_, self._density
        inputs = make_graph_inputs(encoder.columns)
        pairs = zip(encoder.codecs.values(), inputs.values(), strict=True)
        matrix = hstack([codec.export(cells.expand_dims(1)) for codec, cells in pairs])
        rows = matrix if density is None else density.export_imputation(matrix)
        # Without an imputer a missing value must give NaN, which not every activation propagates.
        nan_or_zero = 0 * rows.sum(axis=1)

        def export_network(features: Tensor) -> tuple[Tensor, Tensor]:
            codes, errors = export_layers(self.layers_, features)
            return codes, (errors * errors if self.loss == "mse" else abs(errors)).mean(
                axis=1
            ) + nan_or_zero

        codes, losses = export_network(rows)
        outputs = {"codes": codes + nan_or_zero.expand_dims(1), "reconstruction_error": losses}
        metadata = {}
        if hasattr(self, "offset_"):
            scores = losses
            if self.anomaly_score_ == "population" and density is not None:
                scores = density.export_scores(rows, matrix.isnan()) + nan_or_zero
            elif density is not None and density.index_features.is_index.any():
                scores = export_network(density.index_features.center_rows(rows))[1]
            metadata["threshold"] = threshold = -self.offset_
            outputs |= {"anomaly_score": scores, "prediction": where(scores <= threshold, 1, -1)}

        layer = self.layers_[0]
        typical_values = {
            column.name: layer.input_min[j] + layer.input_range[j] * np.linspace(0, 1, 50)
            for column, j in zip(encoder.columns, encoder.column_starts, strict=True)
        }
        sample = generate_sample_inputs(
            encoder.columns, typical_values, include_missing=bool(density)
        )
        frame = make_sample_frame(encoder.names, encoder.has_names, encoder.columns, sample)
        assessment = self.assess(frame)
        expected = {name: assessment[name].to_numpy() for name in outputs if name in assessment}
        expected["codes"] = assessment.filter(like="code_").to_numpy()
        if "anomaly" in assessment:
            expected["prediction"] = np.where(assessment["anomaly"], -1, 1)
        # A neighbour prototype is the mean of only a few training rows.
        has_prototypes = density is not None and density.scorer.neighbor_scorers
        is_exported = has_prototypes and self.anomaly_score_ == "population"
        names = [column.name for column in encoder.columns] if is_exported else []
        return OnnxExport(inputs, outputs, sample, expected, metadata, row_columns=names)
