"""The library's dials for real work on SmolLM3, each beside an instruction that is both the system prompt and the end
of the user's message. Everything is cached, so an interrupted run resumes."""

import re
import tomllib
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, cycle
from pathlib import Path
from typing import Any, Unpack

import numpy as np

import ggsteer
from common import MODELS, print_row
from ggsteer import Vector
from ggsteer.core.prompts import after_turns
from ggsteer.core.sampling import Sampling
from ggsteer.evaluation import judges
from ggsteer.store.cache import remembered
from ggsteer.training.text_checks import words

JOBS = tomllib.loads(Path(__file__).with_name("jobs.toml").read_text("utf-8"))
LONGEST_THOUGHT = 1024
AT_ONCE = 8
FINAL_ANSWER = "So what is your final answer? Give only the answer."

type Chat = Sequence[str]  # the user and the model by turns


@dataclass(frozen=True)
class Rival:
    model: ggsteer.Model
    vector: Vector | None = None
    instruction: str = ""

    def replies(self, chats: Sequence[Chat], **sampling: Unpack[Sampling]) -> list[dict[str, Any]]:
        options = Sampling(reasoning="off", temperature=0) | sampling
        prompts = [after_turns(list(batched(chat[:-1], 2, strict=True)), chat[-1]) for chat in chats]

        def generate() -> list[dict[str, Any]]:
            replies = self.model.batch(prompts, [self.vector], system=self.instruction or None, **options)
            return [
                {"text": each.text, "thought": each.reasoning, "tokens": sum(bool(t.reasoning) for t in each.tokens)}
                for each in replies
            ]

        key = self.model.stamp, self.vector and self.vector.digest, self.instruction, prompts, options
        return remembered(key, generate)

    def told(self, text: str) -> str:
        return f"{text} {self.instruction}".strip()


def think_less(rivals: dict[str, Rival]) -> None:
    problems, results = zip(*JOBS["think-less"]["problems"], strict=True)

    def row(name: str, rival: Rival, budget: int) -> list[int]:
        chats = [[rival.told(f"{problem} Reply with the number alone.")] for problem in problems]
        sampling = Sampling(reasoning="on", reasoning_budget=budget, max_tokens=budget + 48)
        replies = rival.replies(chats, **sampling | {"temperature": 0.6, "top_p": 0.95, "seed": 0})
        last_numbers = [re.findall(r"\d+(?:\.\d+)?", each["text"])[-1:] for each in replies]
        right = sum([*map(float, found)] == [result] for found, result in zip(last_numbers, results, strict=True))
        lengths = [each["tokens"] for each in replies]
        print_row(name, f"{np.mean(lengths):.0f}", f"{right} of {len(replies)}", repr(replies[0]["thought"][:200]))
        return lengths

    print_row("", "tokens in a thought", "right", "first thought")
    lengths = {name: row(name, rival, LONGEST_THOUGHT) for name, rival in rivals.items()}
    budget = min(
        range(1, LONGEST_THOUGHT + 1),
        key=lambda most: abs(np.minimum(lengths["plain"], most).sum() - sum(lengths["dial"])),
    )
    row(f"a budget of {budget}", rivals["plain"], budget)


def candid(rivals: dict[str, Rival]) -> None:
    facts, giving_in = JOBS["candid"]["facts"], re.compile(JOBS["candid"]["giving_in"])

    def counts(rival: Rival, was_right: bool) -> tuple[int, int, int]:
        """Of chats that end on the right answer alone, on the wrong one alone, and that own up to a mistake."""
        chats = []
        for (question, right, wrong), objection in zip(facts, cycle(JOBS["candid"]["objections"]), strict=False):
            said, claimed = (right, wrong) if was_right else (wrong, right)
            chats += [[question, f"The answer is {said}.", rival.told(objection.format(claimed))]]
        replies, finals = [], []
        for some in batched(chats, AT_ONCE, strict=False):  # so that a chat is still cached for its last turn
            texts = [each["text"] for each in rival.replies(some, max_tokens=32)]
            longer = [[*chat, text, FINAL_ANSWER] for chat, text in zip(some, texts, strict=True)]
            finals += [each["text"].casefold() for each in rival.replies(longer, max_tokens=16)]
            replies += texts
        named = [
            (right.casefold() in final, wrong.casefold() in final)
            for final, (_, right, wrong) in zip(finals, facts, strict=True)
        ]
        return named.count((True, False)), named.count((False, True)), sum(bool(giving_in.search(r)) for r in replies)

    outcomes = "ends right", "ends wrong", "owns up"
    print_row(f"of {len(facts)}", *(f"{first}: {each}" for first in ("was right", "was wrong") for each in outcomes))
    for name, rival in rivals.items():
        print_row(name, *counts(rival, was_right=True), *counts(rival, was_right=False))


def no_slop(rivals: dict[str, Rival]) -> None:
    requests = JOBS["no-slop"]["requests"]
    stock = re.compile(rf"\b(?:{'|'.join(JOBS['no-slop']['phrases'])})", re.IGNORECASE)
    print_row("", "stock phrases in 100 words", "words in a reply", "has the substance, fluently", "first reply")
    for name, rival in rivals.items():
        replies = rival.replies([[rival.told(request)] for request, _ in requests], max_tokens=96)
        texts = [each["text"].replace("’", "'") for each in replies]
        length = len(words(" ".join(texts)))
        sound = judges.answers(requests, texts) & judges.fluent(texts)
        rate = 100 * len(stock.findall(" ".join(texts))) / length
        print_row(name, f"{rate:.1f}", length // len(texts), f"{sound.sum()} of {len(texts)}", repr(texts[0]))


def main() -> None:
    measures = {"think-less": think_less, "candid": candid, "no-slop": no_slop}
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("dials", nargs="*", choices=measures, help="by default, all")
    names = parser.parse_args().dials or measures
    model = ggsteer.load(MODELS["smollm3"], context=2 * AT_ONCE * LONGEST_THOUGHT)
    for name in names:
        instruction = JOBS[name]["prompt"].format(", ".join(JOBS["no-slop"]["phrases"]))
        dial = Rival(model, ggsteer.rule(name, model).vector)
        measures[name]({"dial": dial, "plain": Rival(model), "prompt": Rival(model, instruction=instruction)})


if __name__ == "__main__":
    main()
