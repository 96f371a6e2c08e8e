"""Each operation that the random models leave out, or use in one way only, against ggml's own kernel."""

import ctypes
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest
import torch

from ggsteer.backends.llama.graph import unpacking
from ggsteer.backends.llama.graph.parsing import GgmlTensor, parse
from ggsteer.backends.llama.graph.replay import Replay
from ggsteer.backends.llama.native import function, ggml
from tiny import distance

RANDOM = np.random.default_rng(0)
TOKENS = 70  # more than a chunk


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def shares(*shape):
    return RANDOM.uniform(0.02, 1, shape).astype(np.float32)


def indices(below, *shape):
    return RANDOM.integers(below, size=shape, dtype=np.int32)


def rwkv(count):
    return [0.1 * normal(2 * TOKENS, 3, 64) for _ in range(count)]


X = 2 * normal(2, 3, 5, 32)
YARN = 512, 10000.0, 0.25, 1.0, 1.1, 32.0, 1.0
PLAIN = 512, 10000.0, 1.0, 0.0, 1.0, 32.0, 1.0
UNARY = "abs ceil cos cumsum dup elu expm1 floor gelu_quick hardsigmoid hardswish round sgn sin step sum trunc"
CASES = [
    *((name, X) for name in [*UNARY.split(), "geglu_erf", "geglu_quick", "reglu_swapped", "swiglu"]),
    ("add", X, normal(1, 1, 5, 8)),
    ("acc", X, normal(3, 2, 4), *map(c_size_t, (128, 640, 1920, 8))),
    ("set_2d", X, normal(4, 8), c_size_t(128), c_size_t(20)),
    ("arange", 1.5, 9.0, 0.5),
    ("argmax", X[0, 0]),
    ("diag", X[:, :, :1]),
    ("get_rows", X, indices(5, 2, 3, 7)),
    ("leaky_relu", X, 0.2, c_bool(False)),
    ("mul_mat", normal(1, 3, 4, 32), normal(2, 6, 5, 32)),
    ("out_prod", normal(1, 3, 5, 4), normal(2, 6, 5, 7)),
    ("pad_ext", X, 1, 2, 0, 1, 2, 0, 0, 1),
    *(("pool_1d", X, kind, 4, 2, 1) for kind in (0, 1)),
    *(("pool_2d", X, kind, 4, 2, 2, 1, 1.0, 1.0) for kind in (0, 1)),
    ("roll", X, 3, -1, 1, 0),
    *(("rope_ext", X, indices(900, 3), None, 24, mode, *YARN) for mode in (0, 2)),
    ("rope_ext", X, indices(900, 3), 1 + shares(16), 32, 0, *PLAIN),
    *(("rope_multi", X, indices(900, 12), None, 32, (c_int * 4)(6, 5, 3, 2), mode, *PLAIN) for mode in (8, 40)),
    ("soft_max_ext", X, -shares(5, 32), 0.5, 8.0),
    ("solve_tri", np.tril(0.3 * normal(2, 5, 5)) + 2 * np.eye(5, dtype="f"), normal(2, 5, 4), *map(c_bool, (1, 1, 0))),
    *(("tri", normal(2, 6, 6), kind) for kind in range(4)),
    ("xielu", X, 0.3, 0.7, 0.5, -1e-6),
    ("gated_linear_attn", *rwkv(3), shares(2 * TOKENS, 3, 64), normal(2, 3 * 64 * 64), 0.25),
    ("rwkv_wkv6", *rwkv(3), normal(3, 64), shares(2 * TOKENS, 3, 64), normal(2, 3 * 64 * 64)),
    ("rwkv_wkv7", *rwkv(1), shares(2 * TOKENS, 3, 64), *rwkv(4), normal(2, 3 * 64 * 64)),
    *(
        (
            "gated_delta_net",
            *(0.25 * normal(2, TOKENS, heads, 16) for heads in (2, 2, 4)),
            np.log(shares(2, TOKENS, 4, gates)) / 8,
            shares(2, TOKENS, 4, 1),
            normal(2, 4, 16, 16),
            c_int64(1),
        )
        for gates in (1, 16)
    ),
    *(
        (
            "ssm_scan",
            normal(3, 4, channels, 16),
            normal(2, TOKENS, 4, channels),
            normal(2, TOKENS, 4) - 2,
            -shares(4, rates),
            *normal(2, 2, TOKENS, 2, 16),
            np.array([2, 0], np.int32),
            c_int64(1),
        )
        for channels, rates in [(8, 1), (1, 16)]
    ),
]


@pytest.fixture
def context():
    ggml()
    pointer = unpacking._ggml().init(unpacking._InitParams(2**26, None, False))
    yield pointer
    unpacking._ggml().free(pointer)


def argument(context, value):
    if isinstance(value, np.ndarray):
        make = function("ggml_new_tensor", c_void_p, c_void_p, c_int, c_int, c_void_p)
        tensor = make(context, 26 * (value.dtype == np.int32), value.ndim, (c_int64 * 4)(*value.shape[::-1]))
        ctypes.memmove(GgmlTensor.from_address(tensor).data, value.tobytes(), value.nbytes)
        return c_void_p(tensor)
    return {int: c_int, float: c_float, type(None): c_void_p}.get(type(value), lambda given: given)(value)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_an_operation_equals_ggmls(context, case):
    arguments = [argument(context, value) for value in case[1:]]
    result = function(f"ggml_{case[0]}", c_void_p, c_void_p, *map(type, arguments))(context, *arguments)
    graph = parse([result])
    (ours,) = Replay(None, torch.device("cpu"), np.inf, {}).run(graph.nodes, [graph.logits], {})

    kernels = unpacking._ggml()
    theirs = kernels.graph(context, 16, False)
    kernels.expand(theirs, result)
    kernels.compute(context, theirs, 1)
    kind = np.int32 if graph.logits.is_integer else np.float32
    expected = np.frombuffer(ctypes.string_at(GgmlTensor.from_address(result).data, 4 * ours.numel()), kind)
    assert distance(ours, expected.reshape(graph.logits.shape)) < (1e-3 if "quick" in case[0] else 1e-4)


def test_our_tensor_struct_is_as_long_as_ggmls():
    header = 32  # struct ggml_object
    assert ctypes.sizeof(GgmlTensor) + header == function("ggml_tensor_overhead", c_size_t)()
