"""Text models, on tiny graphs whose token vectors are a lookup table."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import evofit as ef
from evofit.features.text.embeddings import SentenceEmbedder, _load_network
from evofit.features.text.model_files import pin_hub_model
from evofit.utils.serialization import deserialize_fields, serialize_fields

onnx = pytest.importorskip("onnx")
hub_constants = pytest.importorskip("huggingface_hub.constants")

WORDS = ["[UNK]", "red", "green", "blue"]
TEXTS = ["blue red green", "green"]  # of two lengths, so one is padded


def make_tables(seed=0):
    return np.random.default_rng(seed).normal(size=(2, 130, 4)).astype(np.float32)


def write_model(directory, *, seed=0, pooling=None, pooled=False, second_input="position_ids"):
    """A token's vector is its word's plus its position's. The weights are in an external file."""
    make, types = onnx.helper, onnx.TensorProto
    nodes = [
        make.make_node("Gather", ["words", "input_ids"], ["a"]),
        make.make_node("Gather", ["positions", second_input], ["b"]),
        make.make_node("Add", ["a", "b"], ["last_hidden_state"]),
        make.make_node("ReduceMin", ["a"], ["sentence_embedding"], axes=[1], keepdims=0),
    ]
    inputs = [("input_ids", types.INT64), (second_input, types.INT32)]
    outputs = ["last_hidden_state", "sentence_embedding"][: 1 + pooled]
    graph = make.make_graph(
        nodes,
        "tiny",
        [make.make_tensor_value_info(name, dtype, ["n", "m"]) for name, dtype in inputs],
        [make.make_tensor_value_info(name, types.FLOAT, None) for name in outputs],
        list(
            map(
                onnx.numpy_helper.from_array, make_tables(seed), ["words", "positions"], strict=True
            )
        ),
    )
    model = make.make_model_gen_version(graph, opset_imports=[make.make_opsetid("", 17)])
    (directory / "onnx").mkdir(parents=True)
    onnx.save(model, directory / "onnx/model.onnx", save_as_external_data=True, location="w.bin")
    vocabulary = {
        "type": "WordLevel",
        "vocab": {w: i for i, w in enumerate(WORDS)},
        "unk_token": "[UNK]",
    }
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "model": vocabulary,
            "pre_tokenizer": {"type": "Whitespace"},
        }
    }
    if pooling:
        files["1_Pooling/config.json"] = {
            "pooling_mode_mean_tokens": False,
            f"pooling_mode_{pooling}": True,
        }
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(json.dumps(content))
    return str(directory)


def compute_expected(pool):
    words, positions = make_tables()
    ids = [[WORDS.index(word) for word in text.split()] for text in TEXTS]
    vectors = np.array([pool(words[row] + positions[: len(row)]) for row in ids])
    return pytest.approx(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), abs=1e-6)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        (None, lambda x: x.mean(axis=0)),
        ("cls_token", lambda x: x[0]),
        ("max_tokens", lambda x: x.max(axis=0)),
        ("lasttoken", lambda x: x[-1]),
        ("weightedmean_tokens", lambda x: np.average(x, 0, np.arange(len(x)) + 1)),
    ],
)
def test_embedder_follows_the_models_pooling_and_inputs(pooling, pool, tmp_path):
    embedder = SentenceEmbedder.from_model(write_model(tmp_path, pooling=pooling))
    assert embedder.transform(TEXTS) == compute_expected(pool)


def test_embedder_prefers_the_graphs_own_sentence_embedding(tmp_path):
    embedder = SentenceEmbedder.from_model(write_model(tmp_path, pooled=True))
    expected = make_tables()[0][1:4].min(axis=0)
    assert embedder.transform(TEXTS[:1])[0] == pytest.approx(expected / np.linalg.norm(expected))


def test_embedder_of_format_3_keeps_mean_pooling(tmp_path):
    probe = SentenceEmbedder.from_model(write_model(tmp_path / "mean")).probe
    stored = {
        "model": write_model(tmp_path / "cls", pooling="cls_token", pooled=True),
        "probe": probe,
    }
    embedder = deserialize_fields(SentenceEmbedder, stored)
    assert embedder.transform(TEXTS) == compute_expected(lambda x: x.mean(axis=0))


def test_unusable_model_error_names_the_cause(tmp_path):
    with pytest.raises(ef.EvofitError, match="input of text_model 'task_id'"):
        SentenceEmbedder.from_model(write_model(tmp_path / "a", second_input="task_id"))
    Path(write_model(tmp_path / "b"), "onnx/w.bin").unlink()
    with pytest.raises(ef.EvofitError, match=r"lacks w\.bin"):
        SentenceEmbedder.from_model(str(tmp_path / "b"))


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
def test_embedder_keeps_its_commit_after_main_moves(tmp_path, monkeypatch):
    """The hub's client runs offline, on a cache whose snapshots link to blobs."""
    repository = tmp_path / "models--acme--tiny"
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)

    def publish_commit(commit, seed):
        snapshot = Path(write_model(repository / "snapshots" / commit, seed=seed))
        for name in ("blobs", "refs"):
            (repository / name).mkdir(exist_ok=True)
        for i, path in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
            path.symlink_to(path.rename(repository / "blobs" / f"{commit}{i}"))
        (repository / "refs/main").write_text(commit)

    publish_commit("a" * 40, seed=0)
    stored = serialize_fields(SentenceEmbedder.from_model("acme/tiny"))
    publish_commit("b" * 40, seed=1)
    _load_network.cache_clear()
    pin_hub_model.cache_clear()
    embedder = deserialize_fields(SentenceEmbedder, stored)
    assert embedder.transform(TEXTS) == compute_expected(lambda x: x.mean(axis=0))
    assert SentenceEmbedder.from_model("acme/tiny").revision == "b" * 40
