"""Deduplication between the optimiser and the trials: each configuration is evaluated once."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from evofit.optimizers.base import Optimizer
from evofit.search.trial import Trial, Value
from evofit.space import Space
from evofit.utils.arrays import Array, make_rng

_SAMPLING_STREAM, _ENUMERATION_STREAM = "unseen", "sweep"


class TrialQueue:
    """Answers the optimiser's duplicate proposals from a cache, and queues the rest as trials."""

    def __init__(self, space: Space, optimizer: Optimizer) -> None:
        self._space, self._optimizer = space, optimizer
        self._is_exhausted = False
        self._queue: deque[Trial] = deque()
        self._seen: dict[bytes, Trial] = {}
        self._to_replay: dict[bytes, Trial] = {}
        self._results: dict[int, tuple[Value, float]] = {}  # loss and penalty, by trial number
        self._buffered_ids: list[int] = []
        self._buffered_results: list[tuple[Value, float]] = []
        self._last_number = -1
        self._duplicate_count = self._enumeration_count = 0
        # A steady-state optimiser that repeats itself is stuck; a generational one may recover.
        self._max_duplicates = 200 if optimizer.is_replayable else 10
        self._enumeration: Iterator[Array] = iter(())

    def pop_trial(self, *, force: bool = False) -> Trial | None:
        """Return None if the space is exhausted, or if the optimiser is waiting and not `force`."""
        while not self._queue:
            if not self._refill_queue(force):
                return None
        trial = self._queue.popleft()
        self._last_number += 1
        while self._last_number in self._results:
            self._last_number += 1
        trial.number = self._last_number
        return trial

    def add_result(self, trial: Trial, loss: Value, penalty: float) -> None:
        """A replayable optimiser's results are buffered until it is next asked."""
        self._results[trial.number] = result = loss, penalty
        for id_ in trial.ids:
            self._buffered_ids.append(id_)
            self._buffered_results.append(result)
        if not self._optimizer.is_replayable:
            self.flush_results()

    def restore_trial(self, trial: Trial, loss: Value, penalty: float) -> None:
        """Add a trial that an earlier process finished."""
        genome = trial.genome[None]
        (key,) = self._space.make_keys(genome)
        if self._optimizer.is_replayable:
            self._to_replay[key] = trial
        else:
            self._seen[key] = trial
            trial.ids = self._optimizer.register_genomes(genome).tolist()
        self.add_result(trial, loss, penalty)

    def import_trial(self, trial: Trial, loss: Value, penalty: float, *, is_exact: bool) -> None:
        """Add a trial from before the space was widened, which a replay would not propose.

        Unless its genome `is_exact`, with no imputed gene, that configuration may still be tried.
        """
        genome = trial.genome[None]
        self._results[trial.number] = loss, penalty
        if is_exact:
            self._seen[self._space.make_keys(genome)[0]] = trial
            self._optimizer.tell(self._optimizer.register_genomes(genome), [loss], penalty)
        else:
            self._optimizer.tell_approximate(genome, [loss], penalty)

    def add_starting_point(self, genome: Array, values: Mapping[str, Any]) -> None:
        """Its float `values` are kept exactly, without a round trip through the genome."""
        (key,) = self._space.make_keys(genome[None])
        if key not in self._seen:
            self._enqueue_genomes(self._optimizer.register_genomes(genome[None]), genome[None])
        params = self._seen[key].params
        params |= {name: float(values[name]) for name in values if type(params.get(name)) is float}

    def flush_results(self) -> None:
        if not self._buffered_ids:
            return
        losses, penalties = zip(*self._buffered_results, strict=True)
        if tuple in map(type, losses):
            width = max(len(loss) for loss in losses if type(loss) is tuple)
            losses = tuple(loss if type(loss) is tuple else (loss,) * width for loss in losses)
        self._optimizer.tell(self._buffered_ids, losses, penalties if any(penalties) else 0.0)
        self._buffered_ids, self._buffered_results = [], []

    def _refill_queue(self, force: bool) -> bool:
        self.flush_results()
        count = self._optimizer.ready_count or int(force)
        if self._is_exhausted or not count:
            return False
        if self._duplicate_count < self._max_duplicates:
            self._enqueue_genomes(*self._optimizer.ask(count))
        elif (genome := self._find_unseen_genome()) is not None:
            self._enqueue_genomes(self._optimizer.register_genomes(genome[None]), genome[None])
        else:
            self._is_exhausted = True
        return True

    def _enqueue_genomes(self, ids: Array, genomes: Array) -> None:
        seen, to_replay, results = self._seen, self._to_replay, self._results
        seen_count, keys = len(seen), self._space.make_keys(genomes)
        rows, trials = [], []
        for row, (id_, key) in enumerate(zip(ids.tolist(), keys, strict=True)):
            if (trial := seen.get(key)) is None:
                if key not in to_replay:
                    seen[key] = trial = Trial(genomes[row], [id_])
                    rows.append(row)
                    trials.append(trial)
                    continue
                seen[key] = trial = to_replay.pop(key)
            if result := results.get(trial.number):
                self._buffered_ids.append(id_)
                self._buffered_results.append(result)
            else:
                trial.ids.append(id_)
        if rows:
            decoded = self._space.decode_genomes(genomes.take(rows, 0))
            for trial, params in zip(trials, decoded, strict=True):
                trial.params = params
            self._queue.extend(trials)
        self._duplicate_count = 0 if len(seen) > seen_count else self._duplicate_count + len(ids)

    def _find_unseen_genome(self) -> Array | None:
        """Return any new configuration: by sampling if possible, or else by enumeration."""
        space, seed = self._space, self._optimizer.seed
        genomes = space.sample_genomes(make_rng(seed, _SAMPLING_STREAM, len(self._seen)), 64)
        for key, genome in zip(space.make_keys(genomes), genomes, strict=True):
            if key not in self._seen:
                return np.asarray(genome)
        # A second enumeration helps only if a continuous gene has a rarely met condition.
        for _ in range(2):
            for genome in self._enumeration:
                if space.make_keys(genome[None])[0] not in self._seen:
                    return np.asarray(genome)
            self._enumeration_count += 1
            rng = make_rng(seed, _ENUMERATION_STREAM, self._enumeration_count)
            self._enumeration = space.iterate_configurations(rng)
        return None
