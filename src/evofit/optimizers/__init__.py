"""Optimisers over arrays of genomes. They do no I/O, and all of them minimise."""

from collections.abc import Callable
from importlib import import_module

from evofit.optimizers.base import Algorithm
from evofit.optimizers.es import ES
from evofit.optimizers.ga import GA
from evofit.optimizers.sse import SSE
from evofit.utils.errors import check_name

# Name -> (module, class). Modules are imported on demand, because some load SciPy or Optuna.
_REGISTRY = {
    "auto": ("surrogate_sse", "SurrogateSSE"),
    "sse": ("sse", "SSE"),
    "ga": ("ga", "GA"),
    "es": ("es", "ES"),
    "cmaes": ("cma", "CMAES"),
    "tpe": ("tpe", "TPE"),
    "random": ("random_search", "RandomSearch"),
}
OPTIMIZER_NAMES = tuple(_REGISTRY)


def resolve_algorithm(optimizer: str | Algorithm) -> Algorithm:
    if isinstance(optimizer, Algorithm):
        return optimizer
    check_name("optimizer", optimizer, OPTIMIZER_NAMES)
    module, name = _REGISTRY[optimizer]
    cls: Callable[[], Algorithm] = getattr(import_module(f"{__name__}.{module}"), name)
    return cls()


__all__ = ["ES", "GA", "OPTIMIZER_NAMES", "SSE", "Algorithm", "resolve_algorithm"]
