"""Other libraries' optimisers, each behind the same call.

`objective(params)` ends the search by raising. A peer is imported only when it is run, so that each
can live in an environment of its own.
"""

import itertools
import tempfile
import warnings
from pathlib import Path

import evofit as ef


def _select_active(space, params):
    def is_active(gene):
        return all(params[parent] in values for parent, values in (gene.when or {}).items())

    return {name: params[name] for name, gene in space.items() if is_active(gene)}


def _decode_indices(space, sampled):
    """Peers get an ordered choice as an integer, which suits them better than a category."""
    params = {}
    for name, gene in space.items():
        if isinstance(gene, ef.Choice):
            params[name] = gene.values[int(sampled.get(name, 0))]
        else:
            params[name] = (int if isinstance(gene, ef.Int) else float)(sampled[name])
    return _select_active(space, params)


def suggest_params(trial, space):
    params = {}
    for name, gene in space.items():
        if any(params[parent] not in values for parent, values in (gene.when or {}).items()):
            continue
        if not isinstance(gene, ef.Choice):
            method = trial.suggest_int if isinstance(gene, ef.Int) else trial.suggest_float
            params[name] = method(name, gene.low, gene.high, log=gene.log)
        elif gene.ordered:
            params[name] = gene.values[trial.suggest_int(name, 0, gene.level_count - 1)]
        else:
            params[name] = trial.suggest_categorical(name, gene.values)
    return params


def import_quiet_optuna():
    import optuna

    optuna.logging.set_verbosity(optuna.logging.CRITICAL)
    warnings.simplefilter("ignore")
    return optuna


def run_optuna_tpe(objective, space, seed, trials, objectives=1):
    optuna = import_quiet_optuna()
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(sampler=sampler, directions=["minimize"] * objectives)
    study.optimize(lambda trial: objective(suggest_params(trial, space)))


def run_optuna_gp(objective, space, seed, trials):
    optuna = import_quiet_optuna()
    study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed))
    study.optimize(lambda trial: objective(suggest_params(trial, space)))


def _make_configuration_space(space, seed):
    import ConfigSpace as cs

    built = cs.ConfigurationSpace(seed=seed)
    for name, gene in space.items():
        if not isinstance(gene, ef.Choice):
            kind = cs.Integer if isinstance(gene, ef.Int) else cs.Float
            built.add(kind(name, (gene.low, gene.high), log=gene.log))
        elif gene.ordered:
            built.add(cs.Integer(name, (0, gene.level_count - 1)))
        else:
            built.add(cs.Categorical(name, range(gene.level_count)))
    for name, gene in space.items():
        for parent, values in (gene.when or {}).items():
            indices = [space[parent].values.index(value) for value in values]
            built.add(cs.InCondition(built[name], built[parent], indices))
    return built


def run_smac(objective, space, seed, trials):
    """The facade that SMAC3 recommends for hyperparameters, told that the objective is exact."""
    from smac import HyperparameterOptimizationFacade, Scenario
    from smac.runhistory import TrialValue

    with tempfile.TemporaryDirectory() as directory:
        scenario = Scenario(
            _make_configuration_space(space, seed),
            deterministic=True,
            n_trials=trials,
            seed=seed,
            output_directory=Path(directory),
        )
        facade = HyperparameterOptimizationFacade(
            scenario, lambda config, seed=0: 0.0, logging_level=50
        )
        while True:
            asked = facade.ask()
            loss = objective(_decode_indices(space, dict(asked.config)))
            facade.tell(asked, TrialValue(loss), save=False)


def run_hebo(objective, space, seed, trials):
    import numpy as np
    import torch
    from hebo.design_space.design_space import DesignSpace
    from hebo.optimizers.hebo import HEBO

    def describe_gene(gene):
        if not isinstance(gene, ef.Choice):
            kinds = ("int", "pow_int") if isinstance(gene, ef.Int) else ("num", "pow")
            return {"type": kinds[gene.log], "lb": gene.low, "ub": gene.high}
        if gene.ordered:
            return {"type": "int", "lb": 0, "ub": gene.level_count - 1}
        return {"type": "cat", "categories": list(range(gene.level_count))}

    warnings.simplefilter("ignore")
    np.random.seed(seed)  # noqa: NPY002  HEBO draws from the global generators
    torch.manual_seed(seed)
    design = DesignSpace().parse([{"name": n, **describe_gene(gene)} for n, gene in space.items()])
    optimizer = HEBO(design, scramble_seed=seed)
    while True:
        asked = optimizer.suggest_params()
        loss = objective(_decode_indices(space, asked.iloc[0].to_dict()))
        optimizer.observe(asked, np.array([[loss]]))


def run_ipop_cmaes(objective, space, seed, trials):
    """CMA-ES with restarts, each with twice the population (Auger and Hansen, 2005)."""
    import cma
    import numpy as np

    rng = np.random.default_rng(seed)
    lows, highs = (np.array([getattr(g, end) for g in space.values()]) for end in ("low", "high"))
    population = 4 + int(3 * np.log(len(space)))
    for restart in itertools.count():
        options = {
            "bounds": [0, 1],
            "popsize": population * 2**restart,
            "seed": int(rng.integers(1, 2**31)),
            "verbose": -9,
            "tolfun": 1e-4,  # regrets are floored at 0.001, so polishing further would be waste
        }
        start = rng.uniform(0.1, 0.9, len(space)) if restart else np.full(len(space), 0.5)
        cma.CMAEvolutionStrategy(start, 0.2, options).optimize(
            lambda x: objective(dict(zip(space, lows + x * (highs - lows), strict=True)))
        )


PEERS = {
    "optuna-tpe": run_optuna_tpe,
    "optuna-gp": run_optuna_gp,
    "smac": run_smac,
    "hebo": run_hebo,
    "ipop-cmaes": run_ipop_cmaes,
}


def run_optuna_pruned(pruner, train, space, seed, epochs):
    """`train(params)` yields the loss after each epoch."""
    optuna = import_quiet_optuna()

    def objective(trial):
        for epoch, loss in enumerate(train(suggest_params(trial, space)), 1):
            trial.report(loss, epoch)
            if epoch < epochs and trial.should_prune():
                raise optuna.TrialPruned
        return loss

    pruners = {
        "median": optuna.pruners.MedianPruner(),
        "hyperband": optuna.pruners.HyperbandPruner(1, epochs),
    }
    sampler = optuna.samplers.TPESampler(seed=seed)
    # Hyperband draws its brackets from the study's name.
    study = optuna.create_study(study_name=str(seed), sampler=sampler, pruner=pruners[pruner])
    study.optimize(objective)


def run_dehb(train, space, seed, epochs):
    """A promoted configuration resumes from its checkpoint, and pays only for the new epochs."""
    from dehb import DEHB
    from loguru import logger

    trainings = {}
    with tempfile.TemporaryDirectory() as directory:
        optimizer = DEHB(
            cs=_make_configuration_space(space, seed),
            dimensions=len(space),
            min_fidelity=1,
            max_fidelity=epochs,
            n_workers=1,
            seed=seed,
            output_path=directory,
            save_freq="end",
        )
        logger.remove()
        while True:
            job = optimizer.ask()
            params = _decode_indices(space, dict(job["config"]))
            training, losses = trainings.setdefault(tuple(params.values()), (train(params), []))
            fidelity = round(job["fidelity"])
            losses += itertools.islice(training, max(0, fidelity - len(losses)))
            optimizer.tell(job, {"fitness": losses[fidelity - 1], "cost": fidelity})
