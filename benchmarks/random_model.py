"""Llama models with random weights at Q4_0, for timing shapes of which no real model is at hand."""

import math
from dataclasses import astuple, dataclass
from pathlib import Path

import gguf
import numpy as np

from common import SMALL
from ggsteer.store import hub
from ggsteer_convert.gguf_file import write_streaming
from ggsteer_convert.vocabulary import add_vocabulary

Q4_0 = gguf.GGMLQuantizationType.Q4_0
HEAD = 128


@dataclass(frozen=True)
class Shape:
    blocks: int
    width: int
    inner: int
    shared: int  # the width of keys and values
    vocabulary: int


LLAMA_8B = Shape(32, 4096, 14336, 1024, 128_256)
TINY = Shape(2, HEAD, 256, HEAD, 150_000)  # so quick that only the work around it counts, as on a GPU


def write_random(path: Path, sizes: Shape) -> None:
    blocks, width, inner, shared, vocabulary = astuple(sizes)
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_block_count(blocks)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(width // HEAD)
    writer.add_head_count_kv(shared // HEAD)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    add_vocabulary(writer, hub.checkpoint_folder(SMALL), vocabulary)

    in_block = {"attn_norm": (width,), "attn_q": (width, width), "attn_k": (shared, width), "attn_v": (shared, width)}
    in_block |= {"attn_output": (width, width), "ffn_norm": (width,), "ffn_gate": (inner, width)}
    in_block |= {"ffn_up": (inner, width), "ffn_down": (width, inner)}
    shapes = {"token_embd": (vocabulary, width), "output_norm": (width,), "output": (vocabulary, width)}
    shapes |= {f"blk.{block}.{name}": shape for block in range(blocks) for name, shape in in_block.items()}
    random = np.random.default_rng(0)
    pool = gguf.quantize(0.01 * random.standard_normal((2**16, 32), np.float32), Q4_0)  # of blocks of 32 weights
    for name, shape in shapes.items():
        size, kind = (4 * width, None) if len(shape) == 1 else (math.prod(shape) // 32 * pool.shape[1], Q4_0)
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), size, kind)
    tensors = (
        np.ones(shape, np.float32) if len(shape) == 1 else pool[random.integers(len(pool), size=math.prod(shape) // 32)]
        for shape in shapes.values()
    )
    write_streaming(path, writer, tensors)
