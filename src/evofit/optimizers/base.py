"""The ask/tell interface, which accepts results in any order and in partial batches."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from evofit.optimizers.ranking import concatenate_outcomes, make_outcomes
from evofit.optimizers.schemata import Schemata
from evofit.space import GeneSpace, describe_value
from evofit.utils.arrays import Array, make_rng
from evofit.utils.serialization import serialize_fields

if TYPE_CHECKING:
    from evofit.optimizers.learning_curves import LearningCurves

_GENERATION_STREAM = "generations"


class Algorithm(ABC):
    """An optimiser's immutable settings. One instance can create many optimisers."""

    STORED_NAME: ClassVar[str]  # the name of a built-in algorithm in stored files; never changes

    @abstractmethod
    def create_optimizer(self, genes: GeneSpace, seed: int) -> Optimizer: ...

    def to_description(self) -> str:
        """Return the text by which a run directory identifies the algorithm and its settings."""
        if "STORED_NAME" not in vars(type(self)):
            return str(describe_value(self))
        settings = ", ".join(f"{key}={value!r}" for key, value in serialize_fields(self).items())
        return f"{self.STORED_NAME}({settings})"


class Optimizer(ABC):
    """The state of one run of an algorithm."""

    # True if proposals do not depend on the order of results. Such an optimiser is resumed by
    # replaying its proposals; any other is resumed by registering its finished trials.
    is_replayable: ClassVar[bool] = False

    def __init__(self, genes: GeneSpace, seed: int) -> None:
        self.genes, self.seed = genes, seed
        self.thread_count = 1
        self.schemata: list[Schemata] = []
        self.learning_curves: LearningCurves | None = None  # until a trial reports a curve
        self._next_id = 0
        # The latest batch stays one matrix, because its results usually arrive together.
        self._latest_batch: tuple[Array, Array] | None = None
        self._pending_by_id: dict[int, Array] = {}

    @property
    def ready_count(self) -> int:
        """The number of genomes to ask for now; 0 if it is better to wait for results."""
        return 1

    def ask(self, count: int) -> tuple[Array, Array]:
        """Return (count,) ids and (count, genes) genomes, even if `count` exceeds `ready_count`."""
        genomes = self._propose_genomes(count)
        return self.register_genomes(genomes), genomes

    def register_genomes(self, genomes: Array) -> Array:
        """Assign ids to external genomes, so that their results can be told."""
        self._split_latest_batch()
        ids = np.arange(self._next_id, self._next_id + len(genomes))
        self._next_id += len(genomes)
        self._latest_batch = ids, genomes
        return ids

    def tell(self, ids: ArrayLike, losses: ArrayLike, penalties: ArrayLike = 0.0) -> None:
        """Report results for any pending ids, in any order.

        Args:
            losses: (n,) or (n, objectives). NaN marks a failure, which ranks last.
            penalties: (n,). A genome with a higher penalty ranks lower regardless of its loss.
        """
        ids = np.asarray(ids)
        if not len(ids):
            return
        batch = self._latest_batch
        if batch is not None and (ids is batch[0] or ids.tobytes() == batch[0].tobytes()):
            genomes, self._latest_batch = batch[1], None
        else:
            self._split_latest_batch()
            if unknown := set(ids.tolist()) - self._pending_by_id.keys():
                raise KeyError(f"ids {sorted(unknown)} were not asked for, or were told already")
            genomes = np.array([self._pending_by_id.pop(i) for i in ids.tolist()])
        self._record_outcomes(ids, genomes, make_outcomes(losses, penalties))

    def tell_approximate(self, genomes: Array, losses: ArrayLike, penalties: ArrayLike) -> None:
        """Report results of configurations that `genomes` only approximate."""
        self.tell(self.register_genomes(genomes), losses, penalties)

    def add_learning_curve(
        self, genome: Array, steps: ArrayLike, losses: Array, final: ArrayLike | None
    ) -> None:
        """Report a trial's curve, before its result. `final` is None if it was pruned."""
        if self.learning_curves is None:
            from evofit.optimizers.learning_curves import LearningCurves

            self.learning_curves = LearningCurves(self.genes)
        self.learning_curves.add_curve(genome, steps, losses, final)

    def discard_pending(self) -> None:
        """Forget all pending genomes, whose results will never be told."""
        self._latest_batch, self._pending_by_id = None, {}

    def _split_latest_batch(self) -> None:
        if self._latest_batch is not None:
            ids, genomes = self._latest_batch
            self._pending_by_id.update(zip(ids.tolist(), genomes, strict=True))
            self._latest_batch = None

    def _get_pending_genomes(self) -> Array:
        self._split_latest_batch()
        return np.array(list(self._pending_by_id.values())).reshape(-1, self.genes.size)

    @abstractmethod
    def _propose_genomes(self, count: int) -> Array: ...

    @abstractmethod
    def _record_outcomes(self, ids: Array, genomes: Array, outcomes: Array) -> None:
        """`outcomes` is (n, 1 + objectives), as defined in `ranking`."""


class GenerationalOptimizer(Optimizer):
    """Breeds `population_size` offspring at a time, and selects once that many results are told."""

    is_replayable = True

    def __init__(self, genes: GeneSpace, seed: int, population_size: int) -> None:
        super().__init__(genes, seed)
        self.population_size = population_size
        self.rng = make_rng(seed, _GENERATION_STREAM)
        self.parents: Array = np.empty((0, genes.size), genes.dtype)
        self.outcomes: Array = np.empty((0, 2))
        self._queued = self.parents
        self._told_batches: list[tuple[Array, Array, Array]] = []

    @property
    def ready_count(self) -> int:
        has_pending = self._latest_batch is not None or self._pending_by_id
        return len(self._queued) or (0 if has_pending else self.population_size)

    def _propose_genomes(self, count: int) -> Array:
        while len(self._queued) < count:
            self._finish_generation()
            new = self._breed_offspring() if len(self.parents) else self._sample_population()
            self._queued = np.concatenate([self._queued, new]) if len(self._queued) else new
        genomes, self._queued = self._queued[:count], self._queued[count:]
        return genomes

    def _record_outcomes(self, ids: Array, genomes: Array, outcomes: Array) -> None:
        self._told_batches.append((ids, genomes, outcomes))

    def _finish_generation(self) -> None:
        batches = self._told_batches
        if sum([len(ids) for ids, _, _ in batches]) < self.population_size:
            return
        ids, genomes, outcomes = batches[0]
        if len(batches) > 1:
            ids = np.concatenate([batch[0] for batch in batches])
            genomes = np.concatenate([batch[1] for batch in batches])
            outcomes = concatenate_outcomes([batch[2] for batch in batches])
        # Ties are broken by id, never by the order in which results arrived.
        if (id_list := ids.tolist()) != sorted(id_list):
            order = ids.argsort()
            genomes, outcomes = genomes[order], outcomes[order]
        self._told_batches = []
        self._select_parents(genomes, outcomes)

    def get_state(self) -> dict[str, Any]:
        """Return a checkpoint of a GA or an ES. Call this between generations."""
        self._finish_generation()
        rng_state = self.rng.bit_generator.state
        return {"parents": self.parents, "outcomes": self.outcomes, "rng": rng_state}

    def set_state(self, state: dict[str, Any]) -> None:
        self.parents, self.outcomes = state["parents"], state["outcomes"]
        self.rng.bit_generator.state = state["rng"]
        self._told_batches = []

    def _sample_population(self) -> Array:
        return self.genes.sample_genomes(self.rng, self.population_size)

    def _select_parents(self, genomes: Array, outcomes: Array) -> None:
        """Set `parents` and their `outcomes` from a finished generation."""
        self.parents, self.outcomes = genomes, outcomes

    @abstractmethod
    def _breed_offspring(self) -> Array:
        """Return (population_size, genes) offspring of `parents`."""
