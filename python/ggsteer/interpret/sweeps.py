"""One prompt at many strengths."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np

from ..backends.interface import Backend
from ..core.errors import Error
from ..core.prompts import Prompt
from ..core.replies import Reply
from ..core.sampling import Sampling
from ..core.steering import Part, Reading, Rule, scaled
from .pictures import Drawn, Grid, shade

USUAL_SAMPLING = Sampling(max_tokens=96, temperature=0.0, reasoning="off")


@dataclass(frozen=True)
class Sweep(Drawn):
    """The `replies` to one prompt, one for each of the `strengths`."""

    strengths: list[float]
    replies: list[Reply]

    @property
    def readings(self) -> list[float | None]:
        """Each reply's mean score on the first probe that was watched."""
        scores = ([token.readings[0] for token in reply.tokens if token.readings] for reply in self.replies)
        return [float(np.mean(each)) if each else None for each in scores]

    def as_grid(self) -> Grid:
        pairs = list(zip(self.strengths, self.readings, strict=True))
        rows = [f"{strength:+g}" + ("" if score is None else f" (reads {score:+.2f})") for strength, score in pairs]
        most = 2 * max(map(abs, self.strengths)) or 1
        values = np.array([[strength / most if score is None else shade(score)] for strength, score in pairs])
        cells = [[reply.text.strip()] for reply in self.replies]
        return Grid("The reply at each strength", rows, [""], values, cells, down="strength", is_prose=True)


def sweep(
    model: Backend,
    prompt: Prompt,
    parts: Sequence[Part],
    strengths: Sequence[float] | None,
    system: str | None,
    raw: bool,
    watch: Sequence[Reading],
    **given: Unpack[Sampling],
) -> Sweep:
    if not parts:
        raise Error("There is nothing to sweep. Give a dial or a contrast.")
    sampling = USUAL_SAMPLING | given
    if sampling.get("seed") is None:
        sampling["seed"] = secrets.randbits(32)  # one for all, so that only the strength differs
    if strengths is None or not len(strengths):
        strengths = [*(each for each in (-1.0, -0.5) if _is_in_range(scaled(parts, each))), 0.0, 0.5, 1.0]
    steers, raw = [scaled(parts, strength) for strength in strengths], raw or model.tokenizer.template is None
    return Sweep(list(strengths), model.batch([prompt], steers, system=system, raw=raw, watch=watch, **sampling))


def _is_in_range(parts: list[Part]) -> bool:
    return all(part.is_in_range for part in parts if isinstance(part, Rule))
