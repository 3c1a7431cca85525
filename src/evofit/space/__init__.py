"""Search spaces: parameters, conditions, and conversion between genomes and parameter values."""

from evofit.space.parameters import Choice, Float, Int, Parameter, describe_value
from evofit.space.space import GeneSpace, Params, Space

__all__ = ["Choice", "Float", "GeneSpace", "Int", "Parameter", "Params", "Space", "describe_value"]
