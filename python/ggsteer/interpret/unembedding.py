"""The model's final norm and unembedding, read from its GGUF: what turns a block's output into logits."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ggsteer_convert import Array

from ..backends.interface import Backend
from ..backends.llama.tensors import Tensors
from ..core.errors import Error

_TOLERANCE = 0.05  # of the logits' spread


@dataclass(frozen=True)
class Unembedding:
    """Its arrays may be NumPy's or, for fitting, PyTorch's."""

    weight: Any  # [vocabulary, width]
    bias: Any  # [vocabulary]
    norm_weight: Any
    norm_bias: Any
    epsilon: float
    centres: bool  # LayerNorm rather than RMSNorm
    cap: float | None

    @classmethod
    def of(cls, model: Backend) -> Unembedding:
        """Checked against the model's own logits."""
        weights, width = model.weights, model.info.width
        tensors = Tensors(weights.files.paths())

        def first(*names: str, otherwise: Array) -> Array:
            return next((found for name in names if (found := tensors.read(name)) is not None), otherwise)

        def number(key: str) -> float:
            return float(weights.field("{}." + key) or 0)

        zeros = np.zeros(width, np.float32)
        weight = first("output.weight", "token_embd.weight", otherwise=zeros).reshape(-1, width)
        if scale := number("logit_scale"):
            weight *= 1 / scale if model.info.architecture.startswith(("granite", "minicpm")) else scale
        norm_weight, rms_epsilon = tensors.final_norm(), number("attention.layer_norm_rms_epsilon")
        unembedding = cls(
            weight,
            first("output.bias", otherwise=np.zeros(len(weight), np.float32)),
            zeros + 1 if norm_weight is None else norm_weight,
            first("output_norm.bias", otherwise=zeros),
            rms_epsilon or number("attention.layer_norm_epsilon") or 1e-6,  # the metadata's text keeps six decimals
            not rms_epsilon and weights.field("{}.attention.layer_norm_epsilon") is not None,
            number("final_logit_softcapping") or None,
        )
        unembedding._check(model)
        return unembedding

    def standardised(self, hidden: Any) -> Any:
        """The final norm, before its weights."""
        if self.centres:
            hidden = hidden - hidden.mean(-1)[..., None]
        return hidden / ((hidden**2).mean(-1)[..., None] + self.epsilon) ** 0.5

    def normed(self, hidden: Any) -> Any:
        return self.standardised(hidden) * self.norm_weight + self.norm_bias

    def logits(self, hidden: Any, arrays: Any = np) -> Any:
        logits = self.normed(hidden) @ self.weight.T
        logits += self.bias
        return self.cap * arrays.tanh(logits / self.cap) if self.cap else logits

    def effects(self, directions: Array) -> Array:
        """How each of [directions, width], added to the last block's output, moves the logits; up to a scale."""
        return (self.standardised(directions) * self.norm_weight) @ self.weight.T

    def _check(self, model: Backend) -> None:
        tokens = model.tokenizer.encode("It is a")
        own = next(model.logits([tokens], [[0]]))[0]
        hidden = model.trace(tokens, [model.info.blocks - 1])[-1, 0]
        ours = self.logits(hidden)
        # llama.cpp rounds the state to 8 bits where it meets quantized weights, which shows if a few units are huge.
        step = np.abs(self.normed(hidden)).max() / 127
        rounding = step / 12**0.5 * np.linalg.norm(self.weight[::64], axis=1).mean()
        if ours.shape != own.shape or not np.std(ours - own) < _TOLERANCE * np.std(own) + rounding:
            raise Error(
                f"The {model.info.architecture!r} architecture, or an adapter, does more after the last block than "
                "a norm and an unembedding, so its layers cannot be read as words."
            )
