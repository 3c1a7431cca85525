"""Okada's GA and ES in compiled JAX and in pymoo, and a backpropagated network in JAX."""

import time
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np


def split_genome(genome, n, m):
    a, b, c = m * n, m * n + m, 2 * m * n + m
    lead = genome.shape[:-1]
    return (
        genome[..., :a].reshape(*lead, n, m),
        genome[..., a:b],
        genome[..., b:c].reshape(*lead, m, n),
        genome[..., c:],
    )


def reconstruct_rows(weights, X):
    w1, b1, w2, b2 = weights
    return jax.nn.sigmoid(jax.nn.sigmoid(X @ w1 + b1) @ w2 + b2)


@cache
def compile_jax_run(algorithm, n, m, generations):
    """Return a whole run as one compiled function of a key and the table."""
    genes = 2 * m * n + m + n

    def run_generations(key, X):
        compute_losses = jax.vmap(
            lambda g: jnp.abs(reconstruct_rows(split_genome(g, n, m), X) - X).mean()
        )

        def run_es_generation(state, key):
            parents, losses = state
            pick, noise = jax.random.split(key)
            children = parents[jax.random.randint(pick, (100,), 0, 10)]
            children = jnp.clip(children + 0.1 * jax.random.normal(noise, (100, genes)), -5, 5)
            best, order = jax.lax.top_k(-jnp.concatenate([compute_losses(children), losses]), 10)
            return (jnp.concatenate([children, parents])[order], -best), None

        def run_ga_generation(state, key):
            population, losses = state
            keys = jax.random.split(key, 4)
            order = jnp.argsort(losses)
            mothers, fathers = population[
                order[jax.random.randint(keys[0], (2, 98, 10), 0, 100).min(axis=2)]
            ]
            blend_factors = jax.random.uniform(keys[1], (98, genes), minval=-0.5, maxval=1.5)
            children = jnp.clip(mothers + blend_factors * (fathers - mothers), -5, 5)
            # One redrawn gene a child: the paper's mean rate, without a random number per gene.
            indices = jax.random.randint(keys[2], (98,), 0, genes)
            children = children.at[jnp.arange(98), indices].set(
                jax.random.uniform(keys[3], (98,), minval=-5, maxval=5)
            )
            losses = jnp.concatenate([losses[order[:2]], compute_losses(children)])
            return (jnp.concatenate([population[order[:2]], children]), losses), None

        first = jax.random.uniform(key, (100, genes), minval=-5, maxval=5)
        losses = compute_losses(first)
        kept = jnp.argsort(losses)[: 10 if algorithm == "es" else 100]
        keys = jax.random.split(key, generations - 1)
        return jax.lax.scan(
            run_es_generation if algorithm == "es" else run_ga_generation,
            (first[kept], losses[kept]),
            keys,
        )[0][1].min()

    return jax.jit(run_generations)


def run_pymoo(algorithm, X, m, generations):
    """pymoo's own GA and ES, at the same 100 evaluations a generation, scored in one batch."""
    from pymoo.algorithms.soo.nonconvex.es import ES
    from pymoo.algorithms.soo.nonconvex.ga import GA
    from pymoo.core.problem import Problem
    from pymoo.optimize import minimize
    from scipy.special import expit

    n = X.shape[1]

    class Reconstruction(Problem):
        def _evaluate(self, genomes, out, *args, **kwargs):
            w1, b1, w2, b2 = split_genome(genomes.astype(np.float32), n, m)
            out["F"] = np.abs(expit(expit(X @ w1 + b1[:, None]) @ w2 + b2[:, None]) - X).mean(
                axis=(1, 2)
            )

    method = (
        ES(n_offsprings=100, pop_size=10)
        if algorithm == "es"
        else GA(100, eliminate_duplicates=False)
    )
    minimize(
        Reconstruction(n_var=2 * m * n + m + n, xl=-5, xu=5), method, ("n_gen", generations), seed=0
    )


def train_by_backpropagation(
    X, m, loss, *, steps=None, seconds=None, rate=0.01, swap_rate=0.0, binary=False
):
    """Adam with a decaying rate on centred inputs. Returns the model and its seconds.

    `swap_rate` is evofit's swap noise. `binary` trains step units by the straight-through
    estimator. Compilation is not timed.
    """
    X, (rows, n), chunk = jnp.asarray(X, jnp.float32), X.shape, 50
    mean = X.mean(axis=0)

    def compute_outputs(weights, x):
        w1, b1, w2, b2 = weights
        hidden = jax.nn.sigmoid((x - mean) @ w1 + b1)
        if binary:
            hidden += jax.lax.stop_gradient((hidden > 0.5) - hidden)
        return jax.nn.sigmoid((hidden - 0.5) @ w2 + b2)

    @jax.jit
    def train_chunk(state, X, key, rate):
        def update_weights(state, key):
            weights, first, second, t = state
            a, b, c = jax.random.split(key, 3)
            x = X if rows <= 128 else X[jax.random.randint(a, (128,), 0, rows)]
            if swap_rate:
                others = X[jax.random.randint(b, x.shape, 0, rows), jnp.arange(n)]
                x = jnp.where(jax.random.uniform(c, x.shape) < swap_rate, others, x)
            gradient = jax.grad(lambda w: loss(x, compute_outputs(w, x)).sum() / len(x))(weights)
            first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradient)
            second = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, second, gradient)
            size = rate * jnp.sqrt(1 - 0.99**t) / (1 - 0.9**t)
            weights = jax.tree.map(
                lambda w, m, v: w - size * m / (jnp.sqrt(v) + 1e-8), weights, first, second
            )
            return (weights, first, second, t + 1), None

        return jax.lax.scan(update_weights, state, jax.random.split(key, chunk))[0]

    rng, start = np.random.default_rng(0), jnp.clip(mean, 0.02, 0.98)
    w1 = jnp.asarray(rng.normal(0, n**-0.5, (n, m)), jnp.float32)
    weights = (w1, jnp.zeros(m), w1.T, jnp.log(start / (1 - start)))
    zeros = jax.tree.map(jnp.zeros_like, weights)
    state = (weights, zeros, zeros, jnp.float32(1))
    jax.block_until_ready(train_chunk(state, X, jax.random.key(0), 0.0))
    started, done, progress = time.perf_counter(), 0, 0.0
    while progress < 1:
        state = jax.block_until_ready(
            train_chunk(
                state, X, jax.random.key(done), rate * min(1.0, (2.5 * (1 - progress)) ** 2)
            )
        )
        done += chunk
        progress = done / steps if steps else (time.perf_counter() - started) / seconds
    return lambda rows: np.asarray(compute_outputs(state[0], rows)), time.perf_counter() - started
