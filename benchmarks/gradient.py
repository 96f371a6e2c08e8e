"""One step of `distill` beside llama.cpp's forward pass over the same tokens, and the process's peak memory.

Give a model, or --random-8b FILE to write and time a Q4_0 model of Llama 3 8B's shape with random weights.
"""

import resource
from argparse import ArgumentParser
from pathlib import Path

import ggsteer
from common import print_row, seconds
from ggsteer.core.prefix_tree import PrefixTree
from ggsteer.training.examples import stand_in
from ggsteer.training.fitting import Fit
from ggsteer.training.material import material
from random_model import LLAMA_8B, write_random


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?")
    source.add_argument("--random-8b", type=Path, metavar="FILE")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    if arguments.random_8b and not arguments.random_8b.exists():
        write_random(arguments.random_8b, LLAMA_8B)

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
