"""The learners. A `Learner` instance at the top level of a module here is discovered."""

import pkgutil
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

from evofit.learners.base import Fold, FoldShape, Learner, PortfolioConfig, Predictor
from evofit.learners.custom import CustomLearner
from evofit.onnx_export import NotExportableError
from evofit.utils.errors import EvofitError, check_name, import_extra


@cache
def get_builtin_learners() -> dict[str, Learner]:
    names = [module.name for module in pkgutil.walk_packages(__path__, f"{__name__}.")]
    # Private modules hold compiled kernels, which are slow to import.
    modules = [import_module(name) for name in names if "._" not in name]
    values = [value for module in modules for value in vars(module).values()]
    return dict(sorted({x.name: x for x in values if isinstance(x, Learner)}.items()))


def resolve_learners(
    learners: Sequence[Any] | None, *, exportable: bool = False
) -> dict[str, Learner]:
    """Return the learners by name. None selects the default ones that are installed."""
    if learners is None:
        defaults = [x for x in get_builtin_learners().values() if x.is_default and x.is_installed]
        return {x.name: x for x in defaults if x.is_exportable or not exportable}
    resolved: dict[str, Learner] = {}
    for entry in [learners] if isinstance(learners, str) else learners:
        if isinstance(entry, Learner):
            learner = entry
        elif hasattr(entry, "get_params"):
            learner = CustomLearner(entry)
        else:
            check_name("learner", entry, get_builtin_learners())
            learner = get_builtin_learners()[entry]
        if exportable and not learner.is_exportable:
            remedy = "Fit without it, or without exportable (--exportable)."
            raise NotExportableError.from_component(f"The learner {learner.name!r}", remedy)
        if not learner.is_installed:
            import_extra(learner.libraries[0], learner.name)
        if learner.name in resolved or "." in learner.name:
            raise EvofitError(f"learners needs unique names with no dot; got {learner.name!r}.")
        resolved[learner.name] = learner
    if not resolved:
        raise EvofitError("learners is empty. Pass None to use the default learners.")
    return resolved


__all__ = ["Fold", "FoldShape", "Learner", "PortfolioConfig", "Predictor"]
__all__ += ["get_builtin_learners", "resolve_learners"]
