"""Gene spaces, which optimisers search, and search spaces, which map genes to named parameters."""

from collections import Counter
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from evofit.space.nesting import fill_placeholders, find_positions, flatten_parameters
from evofit.space.parameters import Choice, Float, Int, Parameter, describe_value
from evofit.utils.arrays import Array, Rng
from evofit.utils.errors import EvofitError, suggest_name

type Params = dict[str, Any]


class GeneSpace:
    """`size` continuous genes in [low, high]. `Space` adds grids, categories and conditions.

    Attributes:
        level_counts: (size,) the number of values of each gene; 0 means continuous.
        categorical_indices: the genes whose values are unordered.
        sampling_range: the bounds of random genes.
    """

    def __init__(
        self, size: int, low: float = 0.0, high: float = 1.0, dtype: DTypeLike = np.float64
    ) -> None:
        self.size, self.low, self.high = size, low, high
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.sampling_range = low, high
        self.level_counts: Array = np.zeros(size)
        self.categorical_indices: Array = np.empty(0, np.intp)

    def sample_genomes(self, rng: Rng, count: int) -> Array:
        """Return (count, size) uniformly random genomes."""
        genomes = rng.uniform(*self.sampling_range, (count, self.size))
        return self.snap_to_grid(genomes.astype(self.dtype, copy=False))

    def snap_to_grid(self, genomes: Array) -> Array:
        """Move each discrete gene to the position that represents its level."""
        return genomes

    def canonicalize_genomes(self, genomes: Array) -> Array:
        """Snap, and set inactive genes to NaN, so that equal rows are equal configurations."""
        return genomes

    def make_keys(self, genomes: Array) -> list[bytes]:
        """Return a hashable key per genome. Keys are equal exactly when configurations are."""
        rows = np.ascontiguousarray(self.canonicalize_genomes(genomes))
        keys: list[bytes] = rows.view(f"V{rows.itemsize * self.size}").ravel().tolist()
        return keys


class Space(GeneSpace):
    """One gene in [0, 1] per entry and per nested parameter. Other values are constants."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        if not isinstance(entries, Mapping) or not entries:
            raise EvofitError(f"space must be a non-empty dict of parameters; got {entries!r:.80}.")
        self._genes = flatten_parameters(entries)
        super().__init__(len(self._genes))
        self.names, self.parameters = list(self._genes), list(self._genes.values())
        self._nested_names = set(self.names[len(entries) :])
        for name, parameter in self._genes.items():
            if error := parameter.find_definition_error():
                raise EvofitError(f"Parameter {name!r} is not valid: {error}.")
        self.gene_indices = {name: j for j, name in enumerate(self.names)}
        self.level_counts = np.array([p.level_count for p in self.parameters], dtype=float)
        is_categorical = [isinstance(p, Choice) and not p.ordered for p in self]
        self.categorical_indices = np.flatnonzero(is_categorical)
        self._conditions = self._sort_conditions()

        # Linear grids are snapped, and continuous linear genes decoded, in one vectorised step.
        is_log = np.array([getattr(p, "log", False) for p in self], dtype=bool)
        self._linear_grids = np.flatnonzero((self.level_counts > 0) & ~is_log)
        self._log_grids = np.flatnonzero((self.level_counts > 0) & is_log).tolist()
        self._nonlinear_genes = np.flatnonzero((self.level_counts > 0) | is_log).tolist()
        self._lows = np.array([getattr(p, "low", 0) for p in self], dtype=float)
        self._highs = np.array([getattr(p, "high", 0) for p in self], dtype=float)
        self._spans = self._highs - self._lows

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self.parameters)

    def _sort_conditions(self) -> list[tuple[int, int, Array]]:
        """Return (child, parent, the parent's positions that activate it), parents first."""
        graph = {name: list(parameter.when or ()) for name, parameter in self._genes.items()}
        for name, parents in graph.items():
            for parent in set(parents) - set(graph):
                raise EvofitError(
                    f"Parameter {name!r} depends on {parent!r}, which is not in the space. "
                    + suggest_name(parent, graph)
                )
        indices = self.gene_indices
        try:
            self._sorted_genes = [indices[name] for name in TopologicalSorter(graph).static_order()]
        except CycleError as error:
            cycle = " -> ".join(map(repr, error.args[1]))
            raise EvofitError(f"The conditions form a cycle: {cycle}.") from None
        return [
            (child, indices[parent], self._encode_condition(self.names[child], parent, values))
            for child in self._sorted_genes
            for parent, values in (self.parameters[child].when or {}).items()
        ]

    def _encode_condition(self, child: str, parent_name: str, values: Any) -> Array:
        parent = self._genes[parent_name]
        if not parent.level_count:
            raise EvofitError(
                f"Parameter {child!r} depends on {parent_name!r}, which is continuous. "
                "A condition needs a Choice, an Int or a Float with a step."
            )
        is_collection = isinstance(values, list | tuple | set | frozenset | range)
        value_list = values if is_collection and parent.encode_value(values) is None else [values]
        positions = [parent.encode_value(value) for value in value_list]
        if not positions or None in positions:
            raise EvofitError(
                f"Parameter {child!r} is active when {parent_name!r} is {values!r}, "
                "which is outside that parameter's values."
            )
        return np.array(positions)

    def snap_to_grid(self, genomes: Array) -> Array:
        if not len(self._linear_grids) and not self._log_grids:
            return genomes
        snapped = genomes.copy()
        counts = self.level_counts[self._linear_grids]
        levels = np.minimum(np.floor(genomes[:, self._linear_grids] * counts), counts - 1)
        snapped[:, self._linear_grids] = (levels + 0.5) / counts
        for j in self._log_grids:
            gene = self.parameters[j]
            snapped[:, j] = gene.levels_to_positions(gene.positions_to_levels(genomes[:, j]))
        return snapped

    def canonicalize_genomes(self, genomes: Array) -> Array:
        if not self._conditions:
            return self.snap_to_grid(genomes)
        rows = self.snap_to_grid(genomes).copy()
        for child, parent, positions in self._conditions:
            matches = np.abs(rows[:, parent, None] - positions) < 1e-13
            rows[~matches.any(axis=1), child] = np.nan
        return rows

    def decode_genomes(self, genomes: Array) -> list[Params]:
        """Return the active parameter values of each row of (n, size) `genomes`."""
        rows = np.minimum(self._lows + genomes * self._spans, self._highs).tolist()
        for j in self._nonlinear_genes:
            values = self.parameters[j].decode_positions(genomes[:, j])
            for row, value in zip(rows, values, strict=True):
                row[j] = value
        names, nested = self.names, self._nested_names
        decoded = [dict(zip(names, row)) for row in rows]  # noqa: B905  `strict` doubles the cost
        if self._conditions:
            for i, j in np.argwhere(np.isnan(self.canonicalize_genomes(genomes))).tolist():
                del decoded[i][names[j]]
        if nested:
            return [
                {name: fill_placeholders(row[name], row) for name in row if name not in nested}
                for row in decoded
            ]
        return decoded

    def encode_params(self, params: Mapping[str, Any], rng: Rng) -> Array:
        """Return the (size,) genome of `params`. Omitted parameters are sampled at random."""
        genome: Array = self.sample_genomes(rng, 1)[0]
        for name, value in params.items():
            if name not in self._genes:
                suggestion = suggest_name(name, self.names)
                raise EvofitError(f"No parameter {name!r} in the space. {suggestion}")
            if (positions := find_positions(name, value, self._genes)) is None:
                gene = self._genes[name]
                raise EvofitError(f"Parameter {name!r} cannot be {value!r}: it is {gene}.")
            genome[[self.gene_indices[gene] for gene in positions]] = list(positions.values())
        return genome

    def iterate_configurations(self, rng: Rng) -> Iterator[Array]:
        """Yield each configuration of the discrete genes once, with random continuous genes."""
        levels = {j: 0 for j in self._sorted_genes if self.level_counts[j]}
        while True:
            genome = self.sample_genomes(rng, 1)
            for j, level in levels.items():
                genome[0, j] = self.parameters[j].levels_to_positions(level)
            yield genome[0]
            # Increment a mixed-radix counter in which inactive genes have radix 1.
            is_inactive = np.isnan(self.canonicalize_genomes(genome)[0])
            for j in reversed(levels):
                if not is_inactive[j] and levels[j] + 1 < self.level_counts[j]:
                    levels[j] += 1
                    break
                levels[j] = 0
            else:
                return

    def to_description(self) -> dict[str, Params]:
        """Return the space as JSON data for run.json. Conditions list their parents' levels."""
        descriptions = [_describe_parameter(parameter) for parameter in self]
        for child, parent, positions in self._conditions:
            levels = sorted(map(int, self.parameters[parent].positions_to_levels(positions)))
            descriptions[child].setdefault("when", {})[self.names[parent]] = levels
        for name in self._nested_names:
            descriptions[self.gene_indices[name]]["nested"] = True
        return dict(zip(self.names, descriptions, strict=True))

    @classmethod
    def from_description(cls, description: Mapping[str, Params]) -> Space:
        """Invert `to_description`. Values that are not JSON scalars remain descriptions."""
        entries = {name: _build_parameter(data) for name, data in description.items()}
        for name, data in description.items():
            when = {}
            for parent, levels in data.get("when", {}).items():
                positions = entries[parent].levels_to_positions(np.array(levels))
                when[parent] = entries[parent].decode_positions(positions)
            entries[name] = entries[name].with_conditions(when)
        return cls(entries)


def _describe_parameter(gene: Parameter) -> Params:
    if isinstance(gene, Choice):
        values = [describe_value(value) for value in gene.values]
        return {"kind": "Choice", "values": values, "ordered": gene.ordered}
    assert isinstance(gene, Float | Int)
    settings = {"low": gene.low, "high": gene.high, "log": gene.log, "step": gene.step}
    kind = "Int" if isinstance(gene, Int) else "Float"
    return {"kind": kind} | {key: describe_value(value) for key, value in settings.items()}


def _build_parameter(data: Params) -> Parameter:
    if data["kind"] != "Choice":
        cls = Int if data["kind"] == "Int" else Float
        return cls(data["low"], data["high"], log=data["log"], step=data["step"])
    # Values with equal descriptions must stay distinct.
    counts = Counter((type(v), v) for v in data["values"])
    values = [f"{v} ({k})" if counts[type(v), v] > 1 else v for k, v in enumerate(data["values"])]
    return Choice(values, ordered=data["ordered"])
