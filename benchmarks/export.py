"""How closely an adapter and a baked model follow their vector, on a chat that neither was fitted or checked on."""

import tempfile
from argparse import ArgumentParser
from pathlib import Path

import numpy as np

import ggsteer
from common import print_row, seconds
from ggsteer.core.probabilities import divergence
from ggsteer.evaluation.measures import prompt_sets
from ggsteer.exporting.fidelity import as_tokens, each_token

REPLY_TOKENS = 48


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("dial")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave the adapter and the baked model")
    arguments = parser.parse_args()
    model = ggsteer.load(arguments.model)
    vector = ggsteer.Vector(ggsteer.rule(arguments.dial, model).as_vector().directions)
    questions = [question for question, _ in [*prompt_sets()["general"][:4], prompt_sets()["code"][0]]]
    replies = model.answers(questions, vector, max_tokens=REPLY_TOKENS, seed=1)
    text = as_tokens(model, [(question, reply.text) for question, reply in zip(questions, replies, strict=True)])
    plain, steered = (
        each_token(model, text, None),
        {scale: each_token(model, text, vector * scale) for scale in (1, 0.5, -1)},
    )

    def report(name: str, scale: float, logits: np.ndarray, more: str = "") -> None:
        whole, left = (divergence(steered[scale], each).mean() for each in (plain, logits))
        print_row(name, scale, f"{whole:.3f}", f"{left:.4f}", f"{left / whole:.1%}", more)

    print_row(f"{len(text)} tokens", "scale", "plain model's KL", "KL left", "share", "")
    with tempfile.TemporaryDirectory() as folder:
        adapter, baked = (Path(arguments.keep or folder, f"{name}.gguf") for name in ("adapter", "baked"))
        took = seconds(lambda: ggsteer.export(model, vector, adapter))
        for scale in steered:
            model.adapt([(adapter, scale)])
            report("adapter", scale, each_token(model, text, None), f"{took:.0f} s, {adapter.stat().st_size >> 10} KiB")
        model.adapt(())
        ggsteer.bake(model, vector, baked)
        with ggsteer.load(baked) as copy:
            growth = baked.stat().st_size / model.weights.path.stat().st_size - 1
            report("baked", 1, each_token(copy, text, None), f"{growth:.1%} larger")


if __name__ == "__main__":
    main()
