"""What steering costs while generating, beside llama_cpp.Llama with llama.cpp's own control vector."""

from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from itertools import count

import llama_cpp
import numpy as np

import ggsteer
from common import SMALL, in_turns
from ggsteer import Reading, Rule, Vector
from ggsteer.backends.llama.context import set_native_vector
from ggsteer.core.steering import Steer

PROMPT = "Tell me about the ocean."
TOKENS = 64


def stock(
    model: ggsteer.Model, table: np.ndarray | None, changing: bool = False, text: bool = False
) -> Iterator[object]:
    """With `text`, through the call that gives text as ours does; else through the bare loop of token ids."""
    llm = llama_cpp.Llama(
        str(model.weights.path),
        n_ctx=4096,
        n_gpu_layers=-1,
        n_threads=model.backend.threads,
        n_threads_batch=model.backend.threads,
        flash_attn=True,
        verbose=False,
    )
    set_native_vector(llm.ctx, table)
    while text:
        yield from llm.create_completion(model.tokenizer.encode_chat(PROMPT), max_tokens=TOKENS, stream=True, seed=0)
    while True:
        for step, token in zip(
            range(TOKENS), llm.generate(model.tokenizer.encode_chat(PROMPT), temp=0.8), strict=False
        ):
            yield token
            if changing:
                set_native_vector(llm.ctx, table * (1 + step / 100))


def ours(source: str, steer: Steer, changing: bool = False, watch: tuple[Reading, ...] = ()) -> Iterator[object]:
    model = ggsteer.load(source)
    for seed in count():
        stream = model.stream(PROMPT, steer, watch=watch, seed=seed, max_tokens=TOKENS, ignore_end=True)
        for step, token in enumerate(stream):
            yield token
            if changing:
                stream.strength = 1 + step / 100


def report(times: dict[str, np.ndarray], tokens: dict[str, int]) -> None:
    """Each line's cost is the median ratio to the first line, round by round."""
    each = {name: values / tokens.get(name, 1) for name, values in times.items()}
    first = next(iter(each.values()))
    for name, values in each.items():
        print(
            f"  {name:46}{1 / np.median(values):6.0f} tokens/s {np.median(values / first) - 1:+7.1%} time", flush=True
        )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    source = parser.parse_args().model
    model = ggsteer.load(source)
    table = np.random.default_rng(0).normal(0, 0.02, (model.info.blocks, model.info.width)).astype(np.float32)
    everywhere = Vector(dict(enumerate(table)))
    vector = everywhere.only(range(1, model.info.blocks))
    watch = tuple(Reading.along(vector, layer) for layer in vector.layers[::3][:8])
    loops = {
        "unsteered": ours(source, None),
        "steered": ours(source, vector),
        "a new strength on every token": ours(source, vector, changing=True),
        "a clamp on every layer, 8 readings": ours(source, Rule(everywhere, operator="clamp", value=1), watch=watch),
        "llama_cpp.Llama, unsteered": stock(model, None),
        "llama_cpp.Llama, steered": stock(model, table),
        "llama_cpp.Llama, steered, streaming text": stock(model, table, text=True),
        "llama_cpp.Llama, a new strength on every token": stock(model, table, changing=True),
    }
    print(f"{model.info.name}, one sequence, in turns of 8 tokens")
    turns = {name: lambda loop=loop: [next(loop) for _ in range(8)] for name, loop in loops.items()}
    report(in_turns(turns, 120), dict.fromkeys(loops, 8))

    def batch(steers: list[Steer]) -> Callable[[], object]:
        own = ggsteer.load(source)
        prompts = list("ABCDEFGHIJKLMNOP")  # one token each, as Llama has its prompt cached
        return lambda: own.batch(prompts, steers, raw=True, seed=0, max_tokens=TOKENS, ignore_end=True)

    one_at_a_time = loops["llama_cpp.Llama, steered"]
    batches = {
        "unsteered": batch([None] * 16),
        "each with its own steering": batch([Rule(vector, strength) for strength in np.linspace(-1, 1, 16)]),
        "llama_cpp.Llama, one after another": lambda: [next(one_at_a_time) for _ in range(TOKENS)],
    }
    print("16 sequences")
    report(in_turns(batches, 9), dict(zip(batches, [16 * TOKENS, 16 * TOKENS, TOKENS], strict=True)))


if __name__ == "__main__":
    main()
