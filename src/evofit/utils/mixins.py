"""Mixins for scikit-learn estimators."""

import copy
from typing import Any, Self


class SharedExecutorMixin:
    """A Dask client cannot be copied, so clones share `executor` and pickles omit it."""

    executor: Any

    def __sklearn_clone__(self) -> Self:
        without_executor = copy.copy(self)
        cloned: Self = super(SharedExecutorMixin, without_executor).__sklearn_clone__()  # type: ignore[misc]
        cloned.executor = self.executor
        return cloned

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {**state, "executor": None}
