"""The library's probes. Each is a table of pairs in vectors/probes/, or a label of the table of emotions."""

from pathlib import Path

from ..backends.interface import Backend
from ..contrast.datasets import Columns, load_examples
from ..contrast.examples import Examples
from ..interpret.probes.probe import Probe
from . import recipes
lazy from ..interpret.probes.fitting import train_probe

_EMOTIONS = ["anger", "disgust", "fear", "happiness", "sadness", "surprise"]


def names() -> list[str]:
    return sorted([*_EMOTIONS, *(path.stem for path in _folder().glob("*.tsv") if path.stem != "emotions")])


def bundled(name: str) -> list[Path]:
    return sorted(_folder().glob(f"*/{name}.gguf"))


def examples(name: str) -> Examples:
    if name in _EMOTIONS:
        return load_examples(_folder() / "emotions.tsv", columns=Columns(positive_label=name))
    return load_examples(_folder() / f"{name}.tsv")


def train(model: Backend, name: str) -> Probe:
    """Read over the reply, so that each token's score means something; from the middle layers, which carry meaning
    rather than wording, and which so few examples could not tell from the others."""
    blocks = model.info.blocks
    return train_probe(model, examples(name), read="reply", layers=range(blocks // 3, blocks * 7 // 8 + 1))


def _folder() -> Path:
    return recipes.folder() / "probes"
