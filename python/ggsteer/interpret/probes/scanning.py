"""Scoring texts with probes: token by token, or one answer against another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggsteer_convert import Array

from ...backends.capture import Reads
from ...backends.interface import Backend
from ...contrast.encoding import Read, encode, rendered
from ...contrast.examples import Example, exchange
from ...core.errors import Error
from ...core.prefix_tree import common_length
from ...core.prompts import Tokens, conversation
from ...core.steering import Reading, Steer
from ..pictures import Drawn, Grid, shade
from .probe import Framing, Probe

_GAP = "\ufdd1"  # a noncharacter, which stands in for a text to show where its frame puts it


@dataclass(frozen=True)
class Scan(Drawn):
    score: float  # of the whole text, read as the probe was trained to
    tokens: list[str]
    scores: Array  # one for each token

    def as_grid(self) -> Grid:
        title = f"Score {self.score:+.2f}. Orange is present, blue absent."
        hints = [[f"{score:+.2f}" for score in self.scores]]
        return Grid(title, [""], self.tokens, shade(self.scores)[None], hints=hints)


@dataclass(frozen=True)
class Framed:
    """A text among the tokens of its frame."""

    tokens: Tokens
    own: slice
    reply: slice  # what a probe averages

    @classmethod
    def of(cls, model: Backend, framing: Framing, text: Example) -> Framed:
        tokenizer, example = model.tokenizer, framing.around(text)
        if not conversation(text)[-1]["content"].strip():
            raise Error("There is no text to scan.")
        encoded = encode(tokenizer, [example], "reply", framing.raw)
        whole = rendered(tokenizer, example, framing.raw)[0]
        blank = _GAP if isinstance(text, str) else [*text[:-1], {**text[-1], "content": _GAP}]
        head, _, tail = rendered(tokenizer, framing.around(blank), framing.raw)[0].rpartition(_GAP)
        before, through = (tokenizer.encode(whole[:end]) for end in (len(head), len(whole) - len(tail)))
        tokens = encoded.texts[0]
        return cls(tokens, slice(common_length(before, tokens), len(through)), slice(int(encoded.starts[0]), None))


def scan(model: Backend, probe: Probe, text: Example, steer: Steer = None) -> Scan:
    """Scores a text, or the last message of a conversation. Gives the whole's `score`, its `tokens` and their
    `scores`."""
    return scan_many(model, [probe], text, steer)[0]


def scan_many(model: Backend, probes: Sequence[Probe], text: Example, steer: Steer = None) -> list[Scan]:
    """Like `scan`, but gives a result for each of several `probes`.

    Probes that frame their texts alike share one run of the model, which ends at the deepest of their layers.
    """
    scans: dict[Probe, Scan] = {}
    for framing in dict.fromkeys(probe.framing for probe in probes):
        alike = [probe for probe in probes if probe.framing == framing]
        framed = Framed.of(model, framing, text)
        texts = model.tokenizer.texts(framed.tokens[framed.own])
        for probe, scores in zip(alike, _read(model, alike, framed.tokens, steer).T, strict=True):
            whole = scores[-1] if probe.read == "last" else scores[framed.reply].mean()
            scans[probe] = Scan(float(whole), texts, scores[framed.own])
    return [scans[probe] for probe in probes]


def score(model: Backend, probe: Probe, texts: Sequence[Example]) -> Array:
    """Gives the probe's score for each text or conversation. What they have in common is evaluated once."""
    if isinstance(texts, str) or not texts:
        raise Error("Give a list of texts to score.")
    model.info.check_reading(probe, "probe")
    return summaries(model, texts, probe.layer, probe.framing, probe.read) @ probe.direction + probe.bias


def summaries(model: Backend, texts: Sequence[Example], layer: int, framing: Framing, read: Read) -> Array:
    """What a probe reads of each text, [texts, width]."""
    encoded = encode(model.tokenizer, list(map(framing.around, texts)), read, framing.raw)
    reads = Reads.spans(encoded.starts, encoded.stops, np.arange(len(texts)))
    return model.capture(encoded.texts, reads, [layer])[:, 0]


def choose(model: Backend, probe: Probe, question: str, answers: Sequence[str]) -> list[tuple[str, float]]:
    """Ranks `answers` to a `question` by the probe. Gives each with its score, the highest first."""
    if isinstance(answers, str) or len(answers) < 2:
        raise Error("Give at least two answers to choose among.")
    texts = [f"{question} {a}" if probe.framing.amount_of else exchange(question, a) for a in answers]
    return sorted(zip(answers, score(model, probe, texts).tolist(), strict=True), key=lambda pair: -pair[1])


def _read(model: Backend, readings: Sequence[Reading], tokens: Tokens, steer: Steer) -> Array:
    """[tokens, readings]"""
    for reading in readings:
        model.info.check_reading(reading, "probe")
    layers = sorted({reading.layer for reading in readings})

    def project(hidden: Array) -> Array:
        # einsum, because BLAS would leave its threads spinning against llama.cpp's in the next pass.
        columns = [np.einsum("tw,w->t", hidden[:, layers.index(r.layer)], r.direction) + r.bias for r in readings]
        return np.stack(columns, 1)

    return model.trace(tokens, layers, steer, project)
