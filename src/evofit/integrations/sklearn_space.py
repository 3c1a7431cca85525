"""Conversion of scikit-learn's `param_distributions` to a search space."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from evofit.space import Choice, Float, Int, Parameter, Params, Space
from evofit.utils.errors import EvofitError

_SUBSPACE_GENE = "(subspace)"  # stored in run.json


class SklearnSpace:
    """A dict, or a list of alternative dicts, of lists, SciPy distributions and parameters."""

    def __init__(self, space: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        subspaces = [space] if isinstance(space, Mapping) else list(space)
        count = len(subspaces)
        entries: dict[str, Any] = {} if count == 1 else {_SUBSPACE_GENE: Choice(range(count))}
        self._param_names: dict[str, str] = {}
        self._distributions: dict[str, Any] = {}  # of the genes that are quantiles
        for i, subspace in enumerate(subspaces):
            prefix, selected = ("", {}) if count == 1 else (f"{i}:", {_SUBSPACE_GENE: i})
            for name, entry in subspace.items():
                gene = self._convert_entry(prefix + name, entry)
                when = {prefix + parent: values for parent, values in (gene.when or {}).items()}
                entries[prefix + name] = gene.with_conditions(selected | when)
                self._param_names[prefix + name] = name
        self.space = Space(entries)

    def _convert_entry(self, name: str, entry: Any) -> Parameter:
        if isinstance(entry, Parameter):
            return entry
        if hasattr(entry, "ppf"):
            return self._convert_distribution(name, entry)
        if hasattr(entry, "rvs"):
            raise EvofitError(f"Parameter {name!r} needs a distribution with a ppf method.")
        if not isinstance(entry, list | tuple | range | set | np.ndarray):
            return Choice([entry])
        values = entry.tolist() if isinstance(entry, np.ndarray) and entry.ndim == 1 else entry
        is_numeric = all(isinstance(value, Real) for value in values)
        return Choice(sorted(values) if is_numeric else values, ordered=is_numeric)

    def _convert_distribution(self, name: str, distribution: Any) -> Parameter:
        family = getattr(distribution, "dist", distribution).name
        low, high = distribution.support()
        if family == "randint":
            return Int(int(low), int(high))
        if family == "uniform" or (family in ("loguniform", "reciprocal") and low > 0):
            return Float(float(low), float(high), log=family != "uniform")
        if hasattr(distribution, "pmf"):
            values = np.unique(distribution.ppf(np.linspace(0.0005, 0.9995, 1000)))
            return Choice([int(v) if v == int(v) else float(v) for v in values], ordered=True)
        self._distributions[name] = distribution
        return Float(0.0005, 0.9995)

    def compute_quartiles(self) -> dict[str, list[float]]:
        """Return them for each distribution that `space` represents only as a quantile."""
        return {name: d.ppf([0.25, 0.5, 0.75]).tolist() for name, d in self._distributions.items()}

    def to_estimator_params(self, params: Params) -> Params:
        return {
            self._param_names[gene]: float(self._distributions[gene].ppf(value))
            if gene in self._distributions
            else value
            for gene, value in params.items()
            if gene != _SUBSPACE_GENE
        }
