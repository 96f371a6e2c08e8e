"""One step of `distill` beside llama.cpp's forward pass over the same tokens, and the process's peak memory.

Give a model, or --random-8b FILE to write and time a Q4_0 model of Llama 3 8B's shape with random weights.
"""

import math
import resource
from argparse import ArgumentParser
from pathlib import Path

import gguf
import numpy as np

import ggsteer
from common import SMALL, print_row, seconds
from ggsteer.core.prefix_tree import PrefixTree
from ggsteer.store import hub
from ggsteer.training.examples import stand_in
from ggsteer.training.fitting import Fit
from ggsteer.training.material import material
from ggsteer_convert.gguf_file import write_streaming
from ggsteer_convert.vocabulary import add_vocabulary

Q4_0 = gguf.GGMLQuantizationType.Q4_0


def write_random_8b(path: Path, tokenizer: Path) -> None:
    blocks, width, inner, shared, vocabulary = 32, 4096, 14336, 1024, 128256
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_block_count(blocks)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    add_vocabulary(writer, tokenizer, vocabulary)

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


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?")
    source.add_argument("--random-8b", type=Path, metavar="FILE")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    if arguments.random_8b and not arguments.random_8b.exists():
        write_random_8b(arguments.random_8b, hub.checkpoint_folder(SMALL))

    model = ggsteer.load(arguments.model or arguments.random_8b)
    student = model.differentiable(arguments.device)
    texts = material()["questions"][:4]
    batch = [stand_in(model.tokenizer.encode_chat(question), 48) for question in texts]
    tokens = PrefixTree([[*each.prompt, *each.reply[:-1]] for each in batch]).size
    step = Fit(student, model.steerable_layers()).timed([batch])
    forward = seconds(lambda: next(model.logits([list(range(1, tokens + 1))], [[0]])))
    file, peak = model.weights.path.stat().st_size / 2**30, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print_row("file", "tokens", "step", "against llama.cpp's forward", "peak", "on the GPU", "error of the logits")
    times = f"{step.seconds:.2f} s", f"{step.seconds / forward:.1f}×"
    memory = f"{peak:.1f} GiB", f"{step.gpu_memory / 2**30:.1f} GiB"
    print_row(f"{file:.2f} GiB", tokens, *times, *memory, f"{student.error:.1%}")


if __name__ == "__main__":
    main()
