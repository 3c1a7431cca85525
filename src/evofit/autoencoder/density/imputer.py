"""Impute missing values by their conditional means under several mixtures."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evofit.autoencoder.density.mixture import Mixture, MixtureConfig
from evofit.autoencoder.density.ppca import ProbabilisticPCA
from evofit.autoencoder.density.scaling import RobustScaler
from evofit.onnx_export import Tensor, loop_while, map_rows, where
from evofit.utils.arrays import Array, make_rng
from evofit.utils.serialization import deserialize_fields, serialize_fields

_RNG_LABEL = "filler"
_MAX_RANK, _RIDGE = 32, 0.001
_COMPONENT_COUNTS = (8, 32, 64, 128, 256)  # each mixture starts from the previous imputations
_INITIAL_ITERATIONS = 3
_FLOOR_FRACTION = 0.25  # of `missing_variances`; more would oversmooth the fine mixtures


@dataclass
class MixtureImputer:
    """`missing_variances` (n_features,) is the variance that imputing conditional means removes."""

    scaler: RobustScaler
    mixtures: list[Mixture]
    missing_variances: Array

    @classmethod
    def fit(cls, rows: Array, seed: int) -> MixtureImputer:
        scaler, missing = RobustScaler.fit(rows), np.isnan(rows)
        scaled, incomplete = np.where(missing, 0, scaler.transform(rows)), missing.any(axis=1)
        imputer = cls(scaler, [], np.zeros(rows.shape[1]))
        if incomplete.any():
            imputer.missing_variances = _impute_linearly(scaled, missing, scaler.variance_floor)
        floor = scaler.variance_floor + _FLOOR_FRACTION * imputer.missing_variances
        recent: list[Array] = []
        for index, count in enumerate(_COMPONENT_COUNTS):
            config, rng = MixtureConfig(count, _MAX_RANK, _RIDGE), make_rng(seed, _RNG_LABEL, index)
            imputer.mixtures.append(mixture := Mixture.fit(scaled, config, floor, rng))
            if incomplete.any():
                imputed = mixture.impute_rows(scaled[incomplete], missing[incomplete])
                recent = [*recent[-1:], imputed]
                scaled[incomplete] = np.mean(recent, axis=0)
        return imputer

    def impute_rows(self, rows: Array) -> Array:
        scaled, missing = self.scaler.transform(rows), np.isnan(rows)
        mean = np.mean([each.impute_rows(scaled, missing) for each in self.mixtures], axis=0)
        return np.where(missing, self.scaler.inverse_transform(mean), rows)

    def export_imputation(self, rows: Tensor) -> Tensor:
        def impute_row(row: Tensor) -> list[Tensor]:
            scaled, missing = self.scaler.export_transform(row), row.isnan()
            first, *others = (each.export_imputation(scaled, missing) for each in self.mixtures)
            mean = sum(others, first) / len(self.mixtures)
            return [where(missing, self.scaler.export_inverse_transform(mean), row)]

        def impute_if_incomplete(row: Tensor) -> list[Tensor]:
            return loop_while(impute_row, [row], lambda x: x.isnan().any(axis=0), max_iterations=1)

        return map_rows(impute_if_incomplete, rows)[0]

    def to_data(self) -> dict[str, Any]:
        return {
            "scale": serialize_fields(self.scaler),
            "mixtures": [mixture.to_data() for mixture in self.mixtures],
            "gap_variances": self.missing_variances,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> MixtureImputer:
        mixtures = [Mixture.from_data(mixture) for mixture in data["mixtures"]]
        return cls(deserialize_fields(RobustScaler, data["scale"]), mixtures, data["gap_variances"])


def _impute_linearly(scaled: Array, missing: Array, floor: Array) -> Array:
    """Impute `scaled` in place with one component, and return the variance that this removes."""
    for _ in range(_INITIAL_ITERATIONS):
        component = ProbabilisticPCA.fit(scaled, _MAX_RANK, _RIDGE, floor)
        scaled[:] = component.impute_rows(scaled, missing)[0]
    squares = component.compute_conditional_residuals(scaled) ** 2
    variances = np.mean(squares, axis=0, where=~missing | missing.all(axis=0))
    return np.asarray(missing.mean(axis=0) * variances)
