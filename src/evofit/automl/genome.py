"""Candidate configurations, and the stack genome: per learner, a switch and a block of genes."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from evofit.features.expressions import Expression, deserialize_expressions
from evofit.learners.base import PREPROCESSING_PREFIX, FoldShape, Learner
from evofit.space import Choice, Int, Parameter, Params, Space, describe_value
from evofit.utils.arrays import make_rng

type GeneBlock = dict[str, Parameter]

GENERATED_FEATURES_GENE = PREPROCESSING_PREFIX + "bred"
MAX_UNSELECTED_COLUMNS = 100  # a wider table gets a gene for feature selection
_NEAREST_SEED_LABEL = "nearest"


@dataclass
class CandidateConfig:
    """A learner, its active genes and its generated `features`. Each `repeat` has other folds."""

    learner: str
    params: Params
    repeat: int = 0
    features: tuple[Expression, ...] = ()
    exclude_time_index: bool = False

    def __post_init__(self) -> None:
        # Rounding keeps a value equal to itself after a round trip through the genome.
        self.params = {
            name: float(f"{value:.6g}") if type(value) is float else value
            for name, value in self.params.items()
        }
        self.features = deserialize_expressions(self.features)

    @property
    def uses_generated_features(self) -> bool:
        return bool(self.params.get(GENERATED_FEATURES_GENE))

    @property
    def is_detrended(self) -> bool:
        return bool(self.params.get(PREPROCESSING_PREFIX + "trend", "none") != "none")

    @property
    def preprocessing_params(self) -> Params:
        names = (name for name in self.params if name.startswith(PREPROCESSING_PREFIX))
        return {name.removeprefix(PREPROCESSING_PREFIX): self.params[name] for name in names}

    def to_data(self) -> dict[str, Any]:
        return {
            "learner": self.learner,
            "params": {name: describe_value(value) for name, value in self.params.items()},
            "repeat": self.repeat,
            "features": self.features,
            "timeless": self.exclude_time_index,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> CandidateConfig:
        return cls(*(data[key] for key in ("learner", "params", "repeat", "features", "timeless")))

    @cached_property
    def key(self) -> str:
        """A hash of every field. It names the candidate's file, so it must never change."""
        learner, params, *variant = self.to_data().values()
        text = json.dumps([learner, params, *filter(None, variant)], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @cached_property
    def genome_key(self) -> str:
        """The key of the fields that a genome determines."""
        return CandidateConfig(self.learner, self.params).key

    @cached_property
    def family_key(self) -> str:
        """The key that all repeats share."""
        return replace(self, repeat=0).key


def make_preprocessing_genes(learner: Learner, shape: FoldShape) -> GeneBlock:
    """Return only the genes that have an effect on a table of this shape."""
    if learner.input_kind == "frame":
        return {}
    genes: GeneBlock = {"bred": Choice([True, False])}
    if shape.categorical_count and learner.input_kind == "matrix":
        genes["categories"] = Choice(["onehot", "target", "both"])
    if shape.numeric_count > 1 and learner.input_kind == "matrix":
        # A matrix product rounds by a row's position in the batch, which could flip a split.
        projections = [] if shape.is_monotonic else ["rotated", "codes"]
        genes["derived"] = Choice(["none", *projections, "neighbours", "plane"])
    if learner.needs_scaling:
        genes["scaling"] = Choice(["robust", "standard", "quantile"])
    can_offset = shape.has_identity_link and shape.numeric_count and not shape.is_monotonic
    if learner.is_piecewise_constant and can_offset:
        genes["start"] = Choice(["mean", "line"])
    if shape.target_skewness is not None:
        genes["target"] = Choice(["plain", "rate", "sqrt", "log"], ordered=True)
    if shape.trend_kinds:
        genes["trend"] = Choice(["none", *shape.trend_kinds])
    if (width := shape.numeric_count + shape.categorical_count) > MAX_UNSELECTED_COLUMNS:
        genes["columns"] = Int(8, width, log=True)
    return {PREPROCESSING_PREFIX + name: gene for name, gene in genes.items()}


def make_gene_block(learner: Learner, shape: FoldShape) -> GeneBlock:
    return make_preprocessing_genes(learner, shape) | {
        name: gene if isinstance(gene, Parameter) else Choice([gene])
        for name, gene in learner.get_search_space(shape).items()
    }


def make_stack_space(blocks: dict[str, GeneBlock]) -> Space:
    """Genes are named "knn" (the switch), "knn.neighbours" and "knn.prep.scaling"."""
    genes: dict[str, Any] = {}
    for learner, block in blocks.items():
        genes[learner] = Choice([False, True])
        for name, gene in block.items():
            when = {f"{learner}.{parent}": values for parent, values in (gene.when or {}).items()}
            genes[f"{learner}.{name}"] = gene.with_conditions({learner: True} | when)
    return Space(genes)


def split_stack_space(space: Space) -> dict[str, GeneBlock]:
    """The inverse of `make_stack_space`."""
    blocks: dict[str, GeneBlock] = {name: {} for name in space.names if "." not in name}
    for full_name, gene in zip(space.names, space, strict=True):
        learner, _, name = full_name.partition(".")
        if name:
            when = {parent.partition(".")[2]: v for parent, v in (gene.when or {}).items()}
            del when[""]  # the learner's switch
            blocks[learner][name] = gene.with_conditions(when)
    return blocks


def decode_stack(params: Params) -> list[CandidateConfig]:
    """Return a configuration for each learner that is switched on."""
    blocks: dict[str, Params] = {name: {} for name, on in params.items() if "." not in name and on}
    for name, value in params.items():
        learner, _, gene = name.partition(".")
        if gene:
            blocks[learner][gene] = value
    return [CandidateConfig(learner, block) for learner, block in blocks.items()]


def encode_stack(configs: list[CandidateConfig], learners: list[str]) -> Params:
    """The inverse of `decode_stack`."""
    params: Params = dict.fromkeys(learners, False)
    for config in configs:
        params[config.learner] = True
        params |= {f"{config.learner}.{gene}": value for gene, value in config.params.items()}
    return params


def list_portfolio(
    learners: dict[str, Learner], blocks: dict[str, GeneBlock], shape: FoldShape
) -> list[CandidateConfig]:
    """Return the portfolio configurations of all learners, in order of priority."""
    entries, width = [], shape.numeric_count + shape.categorical_count
    for name, learner in learners.items():
        portfolio = learner.get_portfolio(shape)
        for entry in portfolio:
            params = _get_default_preprocessing(learner, shape) | portfolio[0].params | entry.params
            if params["prep.target"] == "auto":
                skew = shape.target_skewness or 0
                params["prep.target"] = "log" if skew > 1.7 else "sqrt" if skew > 0.7 else "plain"
            if params.get("prep.trend") == "auto" and shape.trend_kinds:
                params["prep.trend"] = shape.trend_kinds[-1]
            if "prep.columns" in blocks[name]:
                params["prep.columns"] = min(params["prep.columns"], width)
            entries.append((entry.priority, find_nearest_config(name, blocks[name], params)))
    return [config for _, config in sorted(entries, key=lambda entry: entry[0])]


def make_initial_stacks(configs: list[CandidateConfig], learners: list[str]) -> list[Params]:
    """Return a stack per configuration: the previous stack, with that learner replaced."""
    stack, stacks = {}, []
    for config in configs:
        stack[config.learner] = config
        stacks.append(encode_stack(list(stack.values()), learners))
    return stacks


def make_default_config(learner: Learner, shape: FoldShape) -> CandidateConfig:
    blocks = {learner.name: make_gene_block(learner, shape)}
    return list_portfolio({learner.name: learner}, blocks, shape)[0]


def _get_default_preprocessing(learner: Learner, shape: FoldShape) -> Params:
    # Noise columns hurt smooth learners long before they hurt trees.
    rows, is_smooth = shape.row_count, learner.needs_scaling
    columns = max(8, min(rows // 20, 1000)) if is_smooth else max(300, rows // 5)
    genes = {"bred": True, "derived": "none", "scaling": "robust", "target": "plain"}
    genes |= {"categories": "onehot" if is_smooth else "target", "columns": columns}
    return {PREPROCESSING_PREFIX + name: value for name, value in genes.items()}


def find_nearest_config(learner: str, block: GeneBlock, requested: Params) -> CandidateConfig:
    """Give each active gene its requested value if valid, and else its first or middle value."""
    params: Params = {}
    for name, gene in block.items():
        if gene.encode_value(value := requested.get(name)) is None:
            position = 0.0 if name.startswith(PREPROCESSING_PREFIX) else 0.5
            value = gene.decode_positions(np.array([position]))[0]
        params[name] = value
    if block:  # a round trip through the genome drops the genes whose conditions do not hold
        space = Space(block)
        genome = space.encode_params(params, make_rng(0, _NEAREST_SEED_LABEL))
        params = {name: params[name] for name in space.decode_genomes(genome[None])[0]}
    return CandidateConfig(learner, params)
