"""Conversion of genomes from one space to a superset of it."""

import numpy as np

from evofit.space.parameters import Choice, Parameter
from evofit.space.space import Space
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError


def check_superset(old: Space, new: Space) -> None:
    """Raise unless `new` has every parameter of `old`, with all its choices or both bounds."""
    for name, gene in zip(old.names, old, strict=True):
        if name not in new.gene_indices:
            raise EvofitError(f"parameter {name!r} was removed")
        bounds = np.array([0.0, 1.0])
        for value in gene.values if isinstance(gene, Choice) else gene.decode_positions(bounds):
            _encode_value(name, new.parameters[new.gene_indices[name]], value)


def convert_genomes(genomes: Array, old: Space, new: Space) -> tuple[Array, Array]:
    """Return (n, new.size) genomes, and a mask of their active genes that had to be imputed.

    A gene that `old` lacks is set to the middle of its range, or to its first category.
    """
    converted = np.full((len(genomes), new.size), 0.5)
    converted[:, new.categorical_indices] = 0.0
    had_value = np.zeros(converted.shape, bool)
    was_active = ~np.isnan(old.canonicalize_genomes(genomes))
    for i, (name, gene) in enumerate(zip(old.names, old, strict=True)):
        j = new.gene_indices[name]
        values = gene.decode_positions(genomes[:, i])
        converted[:, j] = [_encode_value(name, new.parameters[j], value) for value in values]
        had_value[:, j] = was_active[:, i]
    converted = new.snap_to_grid(converted)
    is_active = ~np.isnan(new.canonicalize_genomes(converted))
    for j in np.flatnonzero((had_value & ~is_active).any(axis=0)).tolist():
        raise EvofitError(f"parameter {new.names[j]!r} is now inactive in trials that used it")
    return converted, is_active & ~had_value


def _encode_value(name: str, parameter: Parameter, value: object) -> float:
    if (position := parameter.encode_value(value)) is None:
        raise EvofitError(f"parameter {name!r} can no longer be {value!r}")
    return position
