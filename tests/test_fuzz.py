"""Whatever our parsers are given, they return or raise ggsteer.Error. `--hypothesis-profile long` searches further."""

import errno
import json
import pickle
import shutil
import warnings
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggsteer
from common import DATA
from ggsteer import Error, Lens, Probe, Sae, Vector
from ggsteer.contrast.datasets import load_columns, load_examples, load_texts, load_word_pairs
from ggsteer.library import recipes
from tiny import random_vector

PEERS = DATA / "peers"


@contextmanager
def refusing_clearly():
    with suppress(Error), warnings.catch_warnings(action="ignore", category=ggsteer.SteeringWarning):
        yield


def spliced(pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=12).map("".join)


def documents(words):
    names = st.sampled_from(words.split())
    leaves = st.none() | st.booleans() | st.integers(-2, 300) | st.floats() | names | st.text(max_size=3)
    return st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4))


def changed(original, changes):
    """Most changes land in the first kilobyte, where the structure is."""
    content = bytearray(original)
    for place, value in changes:
        content[place % len(content)] = value
    return content


CHANGES = st.lists(st.tuples(st.integers(0, 1023) | st.integers(-400, -1), st.integers(0, 255)), min_size=1, max_size=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.fixture(scope="module")
def llama(gguf_of):
    with ggsteer.load(gguf_of("llama"), threads=1) as model:
        yield model


SPEC_PIECES = [":", "=", "-", ",", "1", "0.5", "1e99", "nan", "٣", "9" * 5000, "\0", "~", "/", "@", ">0", "<"]
SPEC_PIECES += [f":{name}" for name in ("clamp=", "first=", "ramp=", "layers=", "layer=", "if=", "latch", "remove")]


@given(st.sampled_from(["", "words:", "{v}", "{v}:if={v}"]), spliced(SPEC_PIECES))
def test_steering_as_text(llama, folder, start, rest):
    if not (vector := folder / "steer.gguf").exists():
        random_vector(0).save(vector)
    try:
        with refusing_clearly():
            llama.complete("a", ggsteer.rule(start.format(v=vector) + rest, llama), max_tokens=1)
    except OSError as fault:
        assert fault.errno == errno.ENAMETOOLONG


def test_options_may_be_longer_than_a_file_name(llama, tmp_path):
    random_vector(0).save(tmp_path / "v.gguf")
    layers = ",".join(map(str, range(2, 200)))
    assert ggsteer.rule(f"{tmp_path}/v.gguf:layers={layers}", llama).vector.layers == [2, 3, 4, 5]


COLUMNS = "positive negative text label question messages role content user assistant data base target answer 1 (A)"


def read_every_way(path):
    for read in (load_examples, load_texts, load_word_pairs, lambda p: load_columns(p, ["question", "answer"])):
        with refusing_clearly():
            read(path)


@given(spliced([*COLUMNS.split(), *',;\t"\n\r\\ ', "text,label\n", "positive\tnegative\n", "x" * 140_000]))
def test_tables(folder, text):
    for suffix in ("csv", "txt", "jsonl"):
        (path := folder / f"table.{suffix}").write_text(text, "utf-8", newline="")
        read_every_way(path)


@given(documents(COLUMNS))
def test_json_data_sets(folder, content):
    (path := folder / "data.json").write_text(json.dumps(content))
    read_every_way(path)


@given(
    documents(
        "type properties required additionalProperties items minItems maxItems minLength maxLength enum const anyOf "
        "allOf $ref $defs # #/$defs/type object array string integer"
    )
)
def test_json_schemas(llama, schema):
    with refusing_clearly():
        llama.complete("a", json_schema=schema, max_tokens=2)


@given(spliced(['sentence = "a"\n', "against", "questions", "answers", "judge", " = ", *'[]{},"\n.', "1", "true"]))
def test_recipes(folder, text):
    (path := folder / "recipe.toml").write_text(text, "utf-8")
    with refusing_clearly():
        recipes.load(path)


@given(documents("directions layer_activations 1 -1 layer_2 direction.3 blocks.2.hook_resid_pre model_type"))
def test_vectors_as_plain_data(folder, content):
    for name, encoded in [("v.svec", json.dumps(content).encode()), ("v.pkl", pickle.dumps(content))]:
        (folder / name).write_bytes(encoded)
        with refusing_clearly():
            Vector.load(folder / name, blocks=6)


@pytest.fixture(scope="module")
def stored(folder):
    vector = random_vector(0, [0, 1, 2], width=4).described(sentence="a", lowest=-1.0, highest=2.0, model_blocks=6)
    for suffix in ("gguf", "npz", "safetensors"):
        vector.save(folder / f"vector.{suffix}")
    Lens({0: (np.eye(4), np.ones(4))}).save(folder / "lens.gguf")
    shutil.copy(next(recipes.folder().glob("probes/*/anger.gguf")), folder / "probe.gguf")
    shutil.copytree(PEERS / "topk", folder, dirs_exist_ok=True)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def encoding(path):
    Sae.load(path.parent).encode(np.ones((1, 8), np.float32))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "load"),
    [
        *((f"vector.{suffix}", Vector.load) for suffix in ("gguf", "npz", "safetensors")),
        ("lens.gguf", Lens.load),
        ("probe.gguf", Probe.load),
        ("sae_weights.safetensors", encoding),
        ("cfg.json", encoding),
    ],
)
@given(CHANGES)
def test_damaged_files(folder, stored, name, load, changes):
    (folder / name).write_bytes(changed(stored[name], changes))
    with refusing_clearly():
        load(folder / name)
    (folder / name).write_bytes(stored[name])
