"""The wait for the first token after a dial is moved, 3,000 tokens into a chat."""

from argparse import ArgumentParser
from functools import partial

import ggsteer
from common import SMALL, print_row, seconds
from ggsteer.core.prompts import after_turns
from ggsteer.evaluation.measures import prompt_sets

TOKENS = 3000


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    model, turns = ggsteer.load(parser.parse_args().model), []
    dial, asked = ggsteer.rule("pirate", model), prompt_sets()["general"]
    while len(model.tokenizer.encode_chat(after_turns(turns, "Go on."))) < TOKENS:
        turns.append(asked[len(turns) % len(asked)])
    history = after_turns(turns, "Go on.")
    history.append(model.chat(history, dial * 0.5, max_tokens=48, temperature=0).message)
    question = {"role": "user", "content": "Tell me about the ocean."}
    waits = {}
    for name, more in [("each turn keeps its steering", {"steer": dial * 0.5}), ("all take the new one", {})]:
        messages = [each | more if each["role"] == "assistant" else each for each in history]
        waits[name] = seconds(partial(model.chat, [*messages, question], dial, max_tokens=1))
    for name, wait in waits.items():
        print_row(name, f"{wait:.2f} s", f"{max(waits.values()) / wait:.0f}× sooner")


if __name__ == "__main__":
    main()
