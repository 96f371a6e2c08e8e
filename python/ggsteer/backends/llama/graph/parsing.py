"""From ggml's tensors, which share and overwrite memory, to a `Graph`, whose values do neither."""

import ctypes
import math
import re
from collections.abc import Sequence
from ctypes import c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

from ..native import function
from ..tensors import F32, INTEGERS, as_numbers, type_traits
from .nodes import Graph, Node, Stored, Window

# The first value of a tensor that only stands in for ours. A control vector's second value is its block.
PLACEHOLDER = np.float32(-1.2345678e-29)
_VIEWS = ("VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
_HOLDS_WEIGHTS = 1  # a buffer's usage


class GgmlTensor(ctypes.Structure):
    """`struct ggml_tensor` of ggml.h."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),
        ("padding", c_char * 8),
    )


def parse(addresses: Sequence[int]) -> Graph:
    """`addresses` are those of the tensors that ggml was about to compute, in order."""
    parser = _Parser()
    outputs = _block_outputs(addresses)
    logits = None
    for address in addresses:
        parser.compute(address)
        if address in outputs:
            parser.mark_output(address, outputs[address])
        if GgmlTensor.from_address(address).name == b"result_output":
            logits = parser.read(address)
    return Graph(parser.nodes, logits or parser.read(addresses[-1]), parser.blocks)


def _block_outputs(addresses: Sequence[int]) -> dict[int, int]:
    """Where llama.cpp adds its control vector; in blocks that get none, such as block 0, the node named so."""
    steered, named = {}, {}
    for address in addresses:
        tensor = GgmlTensor.from_address(address)
        if match := re.fullmatch(rb"l_out-(\d+)", tensor.name):
            named[int(match[1])] = address
        if tensor.src[1] and _is_placeholder(operand := GgmlTensor.from_address(tensor.src[1])):
            steered[address] = int((ctypes.c_float * 2).from_address(operand.data)[1])
    return {address: block for block, address in named.items() if block not in steered.values()} | steered


def _is_placeholder(tensor: GgmlTensor) -> bool:
    is_given = not tensor.op and tensor.type == F32 and tensor.data and tensor.ne[0]
    return bool(is_given) and ctypes.c_float.from_address(tensor.data).value == PLACEHOLDER


class _Parser:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.blocks: dict[int, Node] = {}
        self._contents: dict[int, Node] = {}  # what each tensor that owns its memory holds by now

    def compute(self, address: int) -> None:
        tensor = GgmlTensor.from_address(address)
        op = _function("ggml_op_desc", c_char_p)(address).decode()
        if op in _VIEWS or not tensor.op:
            return
        operands = tensor.src[: 1 if op == "CPY" else None]  # a cast names itself as its second source
        while operands and not operands[-1]:
            operands.pop()
        sources = [self.read(operand) if operand else None for operand in operands]
        if op == "ADD" and sources[1] and sources[1].op == "PARAMETER":  # the control vector
            op, sources = "CONT", sources[:1]
        self._write(address, Node(op, _shape(tensor), sources, None, tensor.type in INTEGERS, bytes(tensor.op_params)))

    def mark_output(self, address: int, block: int) -> None:
        output = self.read(address)
        added = self._add(Node("PARAMETER", (1, 1, 1, output.shape[3]), detail=block))
        self.blocks[block] = Node("BLOCK", output.shape, [output, added])
        self._write(address, self.blocks[block])

    def read(self, address: int) -> Node:
        tensor = GgmlTensor.from_address(address)
        if not tensor.view_src:
            if address not in self._contents:
                self._contents[address] = self._add(_leaf(address))
            return self._contents[address]
        whole = self.read(tensor.view_src)
        if whole.op == "WEIGHT" and tensor.nb[0] == type_traits(tensor.type).block_bytes:
            return self._add(_weight(tensor, whole.detail.name))  # so that a part of a matrix stays packed
        return self._add(Node("VIEW", _shape(tensor), [whole], _window(tensor), whole.is_integer))

    def _write(self, address: int, result: Node) -> None:
        tensor = GgmlTensor.from_address(address)
        self._add(result)
        if not tensor.view_src:
            self._contents[address] = result
        elif math.prod(result.shape):
            whole = self.read(tensor.view_src)
            written = Node("WRITE", whole.shape, [whole, result], _window(tensor), whole.is_integer)
            self._contents[tensor.view_src] = self._add(written)

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node


def _leaf(address: int) -> Node:
    tensor = GgmlTensor.from_address(address)
    name, shape = tensor.name.decode(errors="replace"), _shape(tensor)
    if _is_placeholder(tensor):
        return Node("PARAMETER", shape, detail=name)
    in_model = tensor.buffer and _function("ggml_backend_buffer_get_usage", c_int)(tensor.buffer) == _HOLDS_WEIGHTS
    if in_model or name.endswith((".lora_a", ".lora_b")):
        return _weight(tensor, name)
    size = _function("ggml_nbytes", c_size_t)(address) if tensor.data else 0
    raw = np.frombuffer(ctypes.string_at(tensor.data, size), np.uint8)
    values = as_numbers(raw, tensor.type).reshape(shape) if raw.any() else None
    return Node("CONSTANT", shape, [], values, tensor.type in INTEGERS)


def _weight(tensor: GgmlTensor, name: str) -> Node:
    stored = Stored(name, tensor.type, tensor.data, _shape(tensor), tuple(tensor.nb[:0:-1]))
    return Node("WEIGHT", stored.shape, [], stored, tensor.type in INTEGERS)


def _shape(tensor: GgmlTensor) -> tuple[int, ...]:
    return tuple(tensor.ne[::-1])


def _window(tensor: GgmlTensor) -> Window:
    traits = type_traits(tensor.type)
    *strides, offset = (
        size * traits.block_values // traits.block_bytes for size in [*tensor.nb[::-1], tensor.view_offs]
    )
    return Window(tuple(strides), offset)


@cache
def _function(name: str, result: type) -> Any:
    return function(name, result, c_void_p)
