"""The cache that makes a stack cost only its new candidates, and the candidates' files."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from evofit.automl.candidate import Candidate
from evofit.automl.genome import CandidateConfig
from evofit.automl.jobs import FoldResult
from evofit.automl.ranking import rank_within_groups, select_leading_candidates
from evofit.automl.worker_dataset import WorkerDataset
from evofit.ensemble.meta_learner import (
    MetaLearner,
    OutOfFoldData,
    fit_inverse_temperature,
    select_greedy_weights,
)
from evofit.ensemble.temporal_blend import DISTANT_FRACTION, select_temporal_weights
from evofit.learners import Learner
from evofit.learners.custom import CustomLearner, deserialize_estimators, serialize_estimators
from evofit.model_selection.temporal import PERIOD_COUNT, list_distant_rows
from evofit.objectives.links import apply_temperature
from evofit.storage import RunDirectory
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError

_EVALUATED_STATES = "complete", "dropped"
_MAX_SHORTLIST_SIZE = 40
_MAX_MODEL_BYTES = 1e9
_BLEND_ROW_COUNT = 12_000
_MAX_REFIT_LOSS_RATIO = 1.1


class CandidateCache:
    """Every candidate so far, and their running greedy blend.

    Attributes:
        rows: the indices of the table's rows whose out-of-fold predictions are kept.
        selection_mask: over `rows`; true for all but the holdout rows.
        periods: over `rows`; each one's block of time, under temporal splits.
        blend, blend_weights: (rows, outputs) predictions, and each candidate's weight by key.
    """

    def __init__(self, data: WorkerDataset) -> None:
        self.objective, self.plan = data.objective, data.plan
        self._extrapolating = {name for name, x in data.learners.items() if x.extrapolates}
        self.is_constrained = bool(data.constraints)
        self.candidates: dict[str, Candidate] = {}
        self.blend_weights: dict[str, float] = {}
        self.blend: Array | None = None
        self.rows = self.plan.oof_indices
        self.selection_mask = ~self.plan.holdout_mask[self.rows]
        self.y, self.weights = data.y[self.rows], data.weights[self.rows]
        self._oof_positions = np.full(len(data.y), -1)
        self._oof_positions[self.rows] = np.arange(len(self.rows))
        self.periods = (
            self.plan.assign_blocks(self.rows, PERIOD_COUNT) if self.plan.is_temporal else None
        )
        self._model_bytes: dict[str, int] = {}
        self._exclude_time_index = False
        self._versions: dict[str, list[Candidate]] = {}

    def list_completed(self) -> list[Candidate]:
        return [each for each in self.candidates.values() if each.state == "complete"]

    def find_best_version(self, config: CandidateConfig) -> Candidate | None:
        """Return the best candidate with the same genes, whatever its features and folds."""
        versions = filter(self._is_eligible, self._versions.get(config.genome_key, ()))
        return min(versions, key=lambda x: (x.state != "complete", x.loss), default=None)

    def was_tried(self, genome_key: str) -> bool:
        return genome_key in self._versions

    def get_contribution(self, genome_key: str) -> tuple[float, float] | None:
        """Return a genome's weight in the blend and its contribution; None if it has not run."""
        versions = [x for x in self._versions.get(genome_key, ()) if x.state in _EVALUATED_STATES]
        if not versions:
            return None
        weight = sum(self.blend_weights.get(x.config.key, 0.0) for x in versions)
        return weight, max(float(np.nan_to_num(x.contribution)) for x in versions)

    def _is_eligible(self, candidate: Candidate) -> bool:
        """Once the time index has proved harmful, candidates that use it are ignored."""
        return candidate.config.exclude_time_index or not self._exclude_time_index

    def list_shortlist(self) -> list[Candidate]:
        """Return the blended candidates, then each group's best, second best and so on."""
        eligible = (x for x in self.list_completed() if x.models and self._is_eligible(x))
        ranked = sorted(eligible, key=lambda candidate: candidate.loss)
        is_unused = [x.config.key not in self.blend_weights for x in ranked]
        order = (rank_within_groups(ranked) * is_unused).argsort(kind="stable")
        return [ranked[i] for i in order[:_MAX_SHORTLIST_SIZE]]

    def select_leaders(self, candidates: list[Candidate]) -> Array:
        """Return the indices of those that a temporal blend is selected from."""
        return select_leading_candidates(
            candidates, self._extrapolating, self.y, self.selection_mask
        )

    def stack_predictions(self, predictions: list[Array]) -> OutOfFoldData:
        shape = len(predictions), len(self.rows), self.objective.output_count
        stacked = np.array(predictions).reshape(shape)
        return OutOfFoldData(self.objective, stacked, self.y, self.weights)

    def stack_families(self, families: list[list[Candidate]]) -> OutOfFoldData:
        """Return the mean predictions of each list of candidates."""
        data = self.stack_predictions([np.mean([x.out_of_fold for x in f], 0) for f in families])
        if any(family[0].distant is not None for family in families):
            distant = np.array([family[0].get_distant_predictions() for family in families])
            data = data._replace(distant_predictions=distant)
        return data._replace(periods=self.periods)

    def sample_selection_indices(self, count: int) -> Array:
        """Return about `count` selection rows, as indices into `rows`; more if a class is rare."""
        indices = np.flatnonzero(self.selection_mask)
        return indices[:: 1 + len(indices) // self.plan.scale_sample_size(count)]

    def compute_loss(self, predicted: Array, mask: Array) -> float:
        return self.objective.compute_mean_loss(self.y[mask], predicted[mask], self.weights[mask])

    def fit_calibration(self, predicted: Array, selection: Array) -> float:
        """Return the inverse temperature for `predicted`, which has only `rows[selection]`."""
        y, weights = self.y[selection], self.weights[selection]
        return fit_inverse_temperature(OutOfFoldData(self.objective, predicted[None], y, weights))

    def merge_fold_predictions(
        self, config: CandidateConfig, results: dict[int, FoldResult]
    ) -> tuple[Array, Array]:
        """Return (rows, outputs) predictions, and a mask of the rows that some fold predicted."""
        totals = np.zeros((len(self.rows), self.objective.output_count), np.float32)
        counts = np.zeros(len(self.rows))
        for fold in sorted(results):
            positions = self._oof_positions[self.plan.get_fold_indices(fold, config.repeat)[1]]
            totals[positions[positions >= 0]] += results[fold].out_of_fold[positions >= 0]
            counts[positions[positions >= 0]] += 1
        return totals / np.maximum(counts, 1, dtype=np.float32)[:, None], counts > 0

    def merge_distant_predictions(self, predicted: Array, first_fold: FoldResult) -> Array | None:
        """Return `predicted` with the later folds' rows as the first fold predicted them."""
        if first_fold.distant_predictions is None:
            return None
        merged, positions = predicted.copy(), self._oof_positions[list_distant_rows(self.plan)]
        merged[positions[positions >= 0]] = first_fold.distant_predictions[positions >= 0]
        return merged

    def assemble_candidate(
        self, config: CandidateConfig, results: dict[int, FoldResult], fold_seconds: float
    ) -> Candidate:
        """`fold_seconds` is the time that was planned for each fold."""
        plan, last = self.plan, results[self.plan.fold_count - 1]
        predicted, _ = self.merge_fold_predictions(config, results)
        inverse_temperature = self.fit_calibration(
            predicted[self.selection_mask], self.selection_mask
        )
        distant = self.merge_distant_predictions(predicted, results[0])
        predicted = apply_temperature(predicted, inverse_temperature).astype(np.float32)
        loss = self.compute_loss(predicted, self.selection_mask)
        if distant is not None:
            distant = apply_temperature(distant, inverse_temperature).astype(np.float32)
            loss += DISTANT_FRACTION * (self.compute_loss(distant, self.selection_mask) - loss)
        # An unusual last window may stop training far too early.
        step = max(last.best_step, int(np.median([x.best_step for x in results.values()])))
        # Time in proportion to the rows gives the refit the same learning schedule.
        ratio = len(plan.strata) / len(plan.get_fold_indices(plan.fold_count - 1)[0])
        planned, cost = ratio * fold_seconds, ratio * max(x.seconds for x in results.values())
        # Of temporal folds, only the last has been trained on recent rows.
        kept = [last] if plan.is_temporal else [results[fold] for fold in range(plan.fold_count)]
        return Candidate(
            config,
            "complete",
            loss=loss,
            seconds=sum(result.seconds for result in results.values()),
            predict_ms=results[0].predict_ms,
            inverse_temperature=inverse_temperature,
            refit={"step": step, "planned": planned, "cost": cost},
            planned_seconds=fold_seconds,
            out_of_fold=predicted,
            models=[result.model for result in kept],
            distant=distant,
        )

    def is_refit_sound(self, candidate: Candidate, refit: FoldResult) -> bool:
        """Test that the refit, which trained on the last fold's rows too, fits them no worse.

        One that the deadline stopped serves only if a refit is needed, and it did half its steps.
        """
        predicted, mask = self.merge_fold_predictions(
            candidate.config, {self.plan.fold_count - 1: refit}
        )
        predicted = apply_temperature(predicted, candidate.inverse_temperature)
        mask &= self.selection_mask
        losses = [self.compute_loss(x, mask) for x in (predicted, candidate.out_of_fold)]
        fits = losses[0] <= _MAX_REFIT_LOSS_RATIO * losses[1] or not mask.any()
        if refit.timed_out and candidate.refit:
            return fits and self.plan.needs_refit and refit.best_step >= candidate.refit["step"] / 2
        return fits

    def add_candidate(self, candidate: Candidate) -> None:
        self.candidates[candidate.config.key] = candidate
        self._versions.setdefault(candidate.config.genome_key, []).append(candidate)
        if candidate.state != "complete":
            return
        self._exclude_time_index |= candidate.config.exclude_time_index
        if not self._is_eligible(candidate):
            return
        shortlist = [x for x in self.list_shortlist() if x is not candidate] + [candidate]
        select_weights: Callable[[OutOfFoldData], Array] = select_greedy_weights
        if self.plan.is_temporal:
            select_weights = select_temporal_weights
            shortlist = [shortlist[i] for i in self.select_leaders(shortlist)]
        data = self.stack_families([[x] for x in shortlist])
        weights = select_weights(data.select_rows(self.sample_selection_indices(_BLEND_ROW_COUNT)))
        pairs = zip(shortlist, weights.tolist(), strict=True)
        self.blend_weights = {x.config.key: weight for x, weight in pairs if weight}
        self.blend = MetaLearner(weights, np.zeros(self.objective.output_count))(data.predictions)
        self._evict_models(candidate)

    def _evict_models(self, added: Candidate) -> None:
        """Past the memory limit, candidates that no ensemble would pick keep only predictions."""
        self._model_bytes[added.config.key] = _count_bytes(added.models)
        if sum(self._model_bytes.values()) > _MAX_MODEL_BYTES:
            kept = {*self.blend_weights, *(x.config.key for x in self.list_shortlist()[:20])}
            for key in self._model_bytes.keys() - kept:
                self.candidates[key].models = []
                del self._model_bytes[key]


def _count_bytes(data: Any) -> int:
    if isinstance(data, dict | list):
        return sum(map(_count_bytes, data.values() if isinstance(data, dict) else data))
    return int(getattr(data, "nbytes", 0))


class CandidateStore:
    """The candidates' files in a run directory. Without a path, it stores nothing.

    `rows_id` is a fingerprint of the rows and folds. Files that have another one are ignored.
    """

    def __init__(self, directory: RunDirectory, rows_id: str, learners: Iterable[Learner]) -> None:
        self._directory, self._rows_id = directory, rows_id
        custom = [x for x in learners if isinstance(x, CustomLearner) and directory.path]
        self.trusted_types = [name for learner in custom for name in learner.get_trusted_types()]

    def save_content(self, config: CandidateConfig, content: dict[str, Any]) -> None:
        self._directory.save_archive(f"members/{config.key}.zip", content | {"rows": self._rows_id})

    def load_content(self, config: CandidateConfig) -> dict[str, Any] | None:
        """Return None unless an earlier process saved the content and it is still readable."""
        try:
            content = self._directory.load_archive(f"members/{config.key}.zip")
            if content is None or content["rows"] != self._rows_id:
                return None
            return content | {
                key: deserialize_estimators(content.get(key, []), self.trusted_types)
                for key in ("models", "final_models")
            }
        except EvofitError as error:
            warnings.warn(f"A stored candidate is fitted again. {error}", stacklevel=2)
            return None

    def save_candidate(self, candidate: Candidate) -> None:
        if self._directory.path is not None:
            content = {"facts": candidate.to_record(), "out_of_fold": candidate.out_of_fold}
            content["models"] = serialize_estimators(candidate.models)
            content["final_models"] = serialize_estimators(candidate.final_models)
            self.save_content(candidate.config, content | {"distant": candidate.distant})

    def load_candidate(self, config: CandidateConfig) -> Candidate | None:
        if (content := self.load_content(config)) is None:
            return None
        candidate = Candidate.from_record(config, content["facts"])
        candidate.out_of_fold, candidate.models = content["out_of_fold"], content["models"]
        candidate.distant, candidate.final_models = content.get("distant"), content["final_models"]
        return candidate
