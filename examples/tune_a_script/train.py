r"""A training script that does not import evofit: a small network that classifies two spirals.

Tune it from this directory:

    evofit tune --space space.toml --trials 40 --pattern "val_loss=(\S+)" -- \
        python train.py --rate {rate} --units {units} --act {act} --slope {slope} --save {folder}
"""

import argparse
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float, default=0.1)
parser.add_argument("--units", type=int, default=16)
parser.add_argument("--act", choices=["tanh", "leaky"], default="tanh")
parser.add_argument("--slope", type=float, default=0.0, help="of the leaky unit, below 0")
parser.add_argument("--epochs", type=int, default=40)
parser.add_argument("--save", type=Path, help="a directory for the weights")
args = parser.parse_args()

rng = np.random.default_rng(0)
labels = rng.integers(2, size=1200)
radius = rng.uniform(0.2, 3, len(labels))
angle = 2 * radius + np.pi * labels + rng.normal(0, 0.4, len(labels))
points = np.column_stack([radius * np.cos(angle), radius * np.sin(angle), np.ones(len(labels))])
training, validation = np.arange(800), np.arange(800, 1200)

first = rng.normal(0, 1, (3, args.units))
second = rng.normal(0, args.units**-0.5, args.units)


def compute_hidden_layer(rows):
    """The units' outputs and their derivatives."""
    inputs = points[rows] @ first
    if args.act == "tanh":
        return np.tanh(inputs), 1 - np.tanh(inputs) ** 2
    slopes = np.where(inputs > 0, 1, args.slope)
    return inputs * slopes, slopes


for epoch in range(1, args.epochs + 1):
    for batch in rng.permutation(training).reshape(-1, 8):
        hidden, derivatives = compute_hidden_layer(batch)
        error = ((1 + np.tanh(hidden @ second / 2)) / 2 - labels[batch]) / len(batch)
        first -= args.rate * points[batch].T @ (np.outer(error, second) * derivatives)
        second -= args.rate * error @ hidden
    logits = compute_hidden_layer(validation)[0] @ second
    loss = np.mean(np.logaddexp(0, logits) - labels[validation] * logits)
    print(f"epoch {epoch} val_loss={loss:.5f}")

if args.save:
    np.savez(args.save / "weights.npz", first=first, second=second)
