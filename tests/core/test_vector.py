import pickle
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ggsteer import Error, SteeringWarning, Vector
from ggsteer.core.vector import Metadata, parse_layers, spell_layers
from tiny import random_vector

directions = st.dictionaries(
    st.integers(0, 40),
    arrays(np.float32, 8, elements=st.floats(width=32, allow_nan=False, allow_infinity=False)),
    min_size=1,
)
metadata = st.builds(Metadata, sentence=st.text(min_size=1), seed=st.integers(0, 2**63 - 1), model_blocks=st.just(41))


@given(directions, metadata, st.sampled_from([".gguf", ".safetensors", ".npz"]))
def test_every_format_round_trips_exactly(tmp_path_factory, values, described, suffix):
    path = tmp_path_factory.mktemp("vector") / f"v{suffix}"
    Vector(values, described).save(path)
    loaded = Vector.load(path)
    assert loaded.metadata == described
    assert {k: v.tobytes() for k, v in loaded.directions.items()} == {k: v.tobytes() for k, v in values.items()}


def test_file_has_what_stock_llama_cpp_accepts(tmp_path):
    Vector({0: np.ones(4), 2: np.arange(4, dtype=np.float16)}).save(tmp_path / "v.gguf")
    reader = gguf.GGUFReader(tmp_path / "v.gguf")
    assert reader.fields["general.architecture"].contents() == "controlvector"
    assert [(t.name, t.tensor_type.name, t.data.tolist()) for t in reader.tensors] == [
        ("direction.2", "F32", [0, 1, 2, 3])
    ]


def test_arithmetic():
    a, b = Vector({1: [1, 2], 2: [3, 4]}), Vector({2: [1, 1], 3: [2, 0]})
    result = a - np.float32(2) * b
    assert {k: v.tolist() for k, v in result.directions.items()} == {1: [1, 2], 2: [1, 2], 3: [-4, 0]}
    assert a.directions[2].tolist() == [3, 4]
    assert a.only(range(2, 9)).layers == [2]
    assert pickle.loads(pickle.dumps(a)).digest == a.digest


def test_scaling_moves_the_usable_range():
    assert (Vector({1: [1]}, Metadata(lowest=-1.0, highest=2.0)) * -2).metadata.usable_range == (-1.0, 0.5)


def test_adding_vectors_of_two_models_warns():
    with pytest.warns(SteeringWarning, match="different models"):
        random_vector(0).described(model_id="a") + random_vector(1).described(model_id="b")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Vector({}), "at least one"),
        (lambda: Vector({1: [1.0], 2: [1.0, 2.0]}), "equally wide"),
        (lambda: Vector({3: [np.nan]}), "layer 3 holds a NaN"),
        (lambda: Vector({-1: [1.0]}), "whole number from 0"),
        (lambda: Vector({1: [1.0]}) * float("nan"), "finite"),
        (lambda: Vector({1: [1e30]}) * 1e30, "infinity"),
        (lambda: Vector({1: [1.0]}) + Vector({1: [1.0, 2.0]}), "1 and 2 wide"),
        (lambda: Vector({1: [1.0]}).only([5]), "none of the layers 5"),
    ],
)
def test_refuses(make, message):
    with pytest.raises(Error, match=message):
        make()


@given(st.sets(st.integers(0, 99), min_size=1))
def test_layer_lists_round_trip(layers):
    assert parse_layers(spell_layers(layers)) == sorted(layers)


def test_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "v.gguf"
    random_vector(0).save(path)
    before = path.read_bytes()

    def full_disk(*arguments, **more):
        raise OSError("No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", full_disk)
    with pytest.raises(Error, match=r"v\.gguf: No space"):
        random_vector(1).save(path)
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [before]


def test_every_truncation_is_refused(tmp_path):
    path = tmp_path / "v.gguf"
    random_vector(0, [1, 2], width=8).save(path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(Error):
            Vector.load(path)


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors", ".npz"])
def test_damaged_bytes_give_a_vector_or_our_error(tmp_path, suffix):
    path = tmp_path / f"v{suffix}"
    random_vector(0, [0, 1], width=8).described(seed=1, sentence="x").save(path)
    whole = path.read_bytes()
    refused = 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ (0xFF if place % 2 else 0x01)]) + whole[place + 1 :])
        try:
            Vector.load(path)
        except Error:
            refused += 1
    assert refused > len(whole) / 5


@pytest.mark.parametrize(
    "rest",
    [struct.pack("<QQ", 2**60, 0), struct.pack("<QQQ1sIIQ", 0, 1, 1, b"k", 9, 0, 2**60)],
    ids=["tensors", "array"],
)
def test_lying_counts_are_refused(tmp_path, rest):
    (tmp_path / "v.gguf").write_bytes(b"GGUF" + struct.pack("<I", 3) + rest)
    with pytest.raises(Error, match="damaged"):
        Vector.load(tmp_path / "v.gguf")


def test_a_newer_format_is_named(tmp_path):
    from ggsteer_convert.gguf_file import write_document

    write_document(tmp_path / "v.gguf", "controlvector", {"format": 2}, {"direction.1": np.ones(2)})
    with pytest.raises(Error, match="newer ggsteer"):
        Vector.load(tmp_path / "v.gguf")
