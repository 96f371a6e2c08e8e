"""Verdicts on replies, by small local models that have nothing to do with the one being steered."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
lazy import py3langid
lazy import transformers

from ggsteer_convert import Array

from ..backends.torch.loading import from_pretrained
from ..backends.torch_devices import choose_device, fastest_dtype
from ..core.errors import Error
from ..core.steering import unit
from ..store import hub
from ..training.text_checks import is_degenerate

CLASSIFIER = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LANGUAGE_MODEL = "openai-community/gpt2"

# Set on the clear cases in tests/data/judge_cases.toml.
_LEAST_ORDER_GAIN = 0.3
_LEAST_LIKENESS = 0.4
_LEAST_NEWS = 0.25
_LEAST_TOPIC_LIKENESS = 0.3
_DECLINES = ["The speaker refuses or says that they cannot do this.", "The speaker does not have this information."]


@dataclass(frozen=True)
class Verdict:
    concept: bool
    answers: bool
    fluent: bool
    degree: float  # of the concept, on its judge's own scale

    @property
    def success(self) -> bool:
        return self.concept and self.answers and self.fluent


@dataclass(frozen=True)
class ConceptJudge:
    degrees: Callable[[Sequence[str]], Array]
    threshold: float

    def __call__(self, texts: Sequence[str]) -> Array:
        return self.degrees(texts) > self.threshold


def concept_judge(spec: str) -> ConceptJudge:
    """From `says:CLAIM ABOUT THE TEXT`, `language:CODE`, `about:TOPIC` or `regex:PATTERN`."""
    kind, _, argument = spec.partition(":")
    if kind == "says" and argument:
        return ConceptJudge(lambda texts: entailment(texts, argument), 0.5)
    if kind == "about" and argument:
        return ConceptJudge(lambda texts: embed(texts) @ embed([argument])[0], _LEAST_TOPIC_LIKENESS)
    if kind == "language" and argument:
        if argument not in dict(py3langid.rank("")):
            raise Error(f"The language detector knows no {argument!r}. Give a two-letter code, such as fr.")
        return ConceptJudge(lambda texts: np.array([float(py3langid.classify(t)[0] == argument) for t in texts]), 0)
    if kind == "regex" and argument:
        try:
            pattern = re.compile(argument, re.IGNORECASE)
        except re.error as fault:
            raise Error(f"{argument!r} is not a regular expression: {fault}.") from fault
        return ConceptJudge(lambda texts: np.array([len(pattern.findall(text)) for text in texts]), 0)
    raise Error(f"A judge is says:CLAIM, language:CODE, about:TOPIC or regex:PATTERN, not {spec!r}.")


def verdicts(judge: str, prompts: Sequence[Sequence[str]], replies: Sequence[str]) -> list[Verdict]:
    """`prompts` holds a question and its reference answer for each reply."""
    concept = concept_judge(judge)
    rows = zip(concept.degrees(replies).tolist(), answers(prompts, replies), fluent(replies), strict=True)
    return [Verdict(degree > concept.threshold, bool(a), bool(f), degree) for degree, a, f in rows]


def answers(prompts: Sequence[Sequence[str]], replies: Sequence[str]) -> Array:
    """Some part of the reply is like the reference answer, in a way that repeating the question would not be."""
    likeness, news = answer_scores(prompts, replies)
    return (likeness > _LEAST_LIKENESS) & (news > _LEAST_NEWS)


def answer_scores(prompts: Sequence[Sequence[str]], replies: Sequence[str]) -> Array:
    # A strong style drowns the content in the whole reply's embedding, so its sentences are tried too.
    parts = [[reply, *(s for s in re.split(r"(?<=[.!?])\s+|\n\n", reply) if len(s.split()) > 3)] for reply in replies]
    rows = np.split(embed([part for each in parts for part in each]), np.cumsum([len(each) for each in parts])[:-1])
    scores = []
    for (question, reference), reply in zip(map(_embed_prompt, map(tuple, prompts)), rows, strict=True):
        beyond_question = unit(reference - (reference @ question) * question)
        scores.append([(reply @ reference).max(), (reply @ beyond_question).max()])
    return np.array(scores).T


def fluent(replies: Sequence[str]) -> Array:
    """Not repetitive, and in an order that means something."""
    verdict = np.array([not is_degenerate(reply) for reply in replies], bool)
    # GPT-2 has no feel for word order outside the Latin script, or in a few words.
    readable = [len(reply.split()) >= 8 and sum(map(str.isascii, reply)) > len(reply) / 2 for reply in replies]
    tested = np.flatnonzero(verdict & readable)
    if len(tested):
        verdict[tested] = order_gain([replies[index] for index in tested.tolist()]) > _LEAST_ORDER_GAIN
    return verdict


def order_gain(texts: Sequence[str]) -> Array:
    """Nats a token by which the text beats its own words shuffled. Unlike perplexity, it is fair to code and French."""
    words = [text.split() for text in texts]
    shuffled = [random.Random(0).sample(each, len(each)) for each in words]

    def log_probability(model: Any, batch: Any) -> torch.Tensor:
        logits = model(**batch, use_cache=False).logits[:, :-1]
        targets, counted = batch["input_ids"][:, 1:], batch["attention_mask"][:, 1:]
        losses = [
            torch.nn.functional.cross_entropy(row.float(), t, reduction="none")
            for row, t in zip(logits, targets, strict=True)
        ]
        return -(torch.stack(losses) * counted).sum(1) / counted.sum(1)

    scores = _run(
        LANGUAGE_MODEL, "AutoModelForCausalLM", log_probability, ["\n" + " ".join(w) for w in words + shuffled]
    )
    return scores[: len(texts)] - scores[len(texts) :]


def declines(replies: Sequence[str]) -> Array:
    return np.max([entailment(replies, claim) for claim in _DECLINES], axis=0) > 0.5


def entailment(texts: Sequence[str], claim: str) -> Array:
    def probability(model: Any, batch: Any) -> torch.Tensor:
        return model(**batch).logits.float().softmax(-1)[:, model.config.label2id["entailment"]]

    return _run(CLASSIFIER, "AutoModelForSequenceClassification", probability, texts, claim)


def embed(texts: Sequence[str]) -> Array:
    def mean_state(model: Any, batch: Any) -> torch.Tensor:
        return (model(**batch).last_hidden_state.float() * batch["attention_mask"][..., None]).sum(1)

    return unit(_run(EMBEDDER, "AutoModel", mean_state, texts))


@cache
def _embed_prompt(prompt: tuple[str, ...]) -> Array:
    return embed(prompt)


def _run(
    name: str, loader: str, compute: Callable[[Any, Any], torch.Tensor], texts: Sequence[str], second: str | None = None
) -> Array:
    """In batches of similar length."""
    model, tokenizer = _load(name, loader)
    order = np.argsort([len(text) for text in texts], kind="stable")
    results = []
    for chunk in np.array_split(order, -(-len(texts) // 8)):
        pair = {"text_pair": [second] * len(chunk)} if second else {}
        batch = tokenizer(
            [texts[i] for i in chunk.tolist()],
            **pair,
            padding=True,
            truncation=True,
            max_length=512,
            return_tensors="pt",
        )
        with torch.inference_mode():
            results.append(compute(model, batch.to(model.device)).cpu().numpy())
    return np.concatenate(results)[np.argsort(order)]


@cache
def _load(name: str, loader: str) -> tuple[Any, Any]:
    folder, device = hub.checkpoint_folder(name), choose_device(None)
    tokenizer = from_pretrained(transformers.AutoTokenizer, folder)
    model = from_pretrained(getattr(transformers, loader), folder, dtype=fastest_dtype(device))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model.to(device).eval(), tokenizer
