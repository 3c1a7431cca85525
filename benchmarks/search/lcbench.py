"""Learning curves of a network on 34 tasks: YAHPO Gym's surrogate of LCBench."""

import json
from functools import cache

import numpy as np

import evofit as ef
from benchmarks.common import DATA, compute_cached
from evofit.space import Space

EPOCHS = 52
SPACE = {  # in the order of the model's inputs
    "batch_size": ef.Int(16, 512, log=True),
    "learning_rate": ef.Float(1e-4, 0.1, log=True),
    "momentum": ef.Float(0.1, 0.99),
    "weight_decay": ef.Float(1e-5, 0.1),
    "num_layers": ef.Int(1, 5),
    "max_units": ef.Int(64, 1024, log=True),
    "max_dropout": ef.Float(0.0, 1.0),
}
TIME, ACCURACY, LOSS = 0, 1, 2  # columns of the model's output

_CODES = json.loads((DATA / "lcbench" / "encoding.json").read_text())["OpenML_task_id"]
TASKS = sorted(_CODES.keys() - {"#na#", "167083"}, key=int)  # as the benchmark itself has them
TUNING, HELD_OUT = TASKS[::2], TASKS[1::2]


@cache
def _load_model():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(DATA / "lcbench" / "model.onnx", options)


def evaluate_configurations(task, configurations, epochs):
    """A row of outputs per pair of configuration and epoch."""
    rows = [[e, *(params[name] for name in SPACE)] for params in configurations for e in epochs]
    inputs = {
        "x_cat": np.full((len(rows), 1), _CODES[task], np.int32),
        "x_cont": np.array(rows, np.float32),
    }
    return _load_model().run(None, inputs)[0].astype(float)


def evaluate_final_epoch(task, params):
    return evaluate_configurations(task, [params], [EPOCHS])[0]


def iterate_curve(task, params, output=LOSS):
    """The output after each epoch, in batches that grow, because most trials end early."""
    for first, last in ((1, 3), (4, 12), (13, EPOCHS)):
        yield from evaluate_configurations(task, [params], range(first, last + 1))[
            :, output
        ].tolist()


@cache
def get_reference_values(task):
    """The final loss and time: the lowest that a large search finds, and the median at random."""

    def search_reference_values():
        space, rng = Space(SPACE), np.random.default_rng(0)
        random = space.sample_genomes(rng, 2000)
        outputs = evaluate_configurations(task, space.decode_genomes(random), [EPOCHS])
        references = {}
        for name, column in {"loss": LOSS, "time": TIME}.items():
            genomes, values = random, outputs[:, column]
            for sigma in np.geomspace(0.3, 0.01, 12):
                elites = values.argsort()[:20]
                children = genomes[elites].repeat(15, axis=0)
                children = np.clip(children + sigma * rng.standard_normal(children.shape), 0, 1)
                scores = evaluate_configurations(task, space.decode_genomes(children), [EPOCHS])[
                    :, column
                ]
                genomes = np.vstack([genomes[elites], children])
                values = np.append(values[elites], scores)
            references[name] = values.min(), np.median(outputs[:, column])
        return references

    return compute_cached(f"search/lcbench/{task}", search_reference_values)


def compute_regret(task, loss):
    """0 is the best known and 1 the median configuration. The floor keeps its logarithm finite."""
    best, median = get_reference_values(task)["loss"]
    return np.maximum((np.asarray(loss) - best) / (median - best), 1e-3)
