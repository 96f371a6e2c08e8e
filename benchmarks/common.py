"""What the benchmarks share: the models, the public data, repeng, and a stopwatch."""

import json
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
lazy import repeng

from ggsteer.backends.tokenizer import Tokenizer
from ggsteer.contrast.examples import Examples
from ggsteer.evaluation.statistics import Estimate

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MODELS = {"olmo2": "allenai/OLMo-2-0425-1B-Instruct:Q4_K_M", "smollm3": "HuggingFaceTB/SmolLM3-3B:Q4_K_M"}
PROGRAMS = Path(__file__).parents[1] / "build" / "peers" / "bin"  # stock llama.cpp's, from `make peers`


def parser_with_samples(description: str | None) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument(
        "--samples", type=Path, required=True, help="the folder with datasets/ in it; see docs/figures.md"
    )
    return parser


def reply_stems(samples: Path) -> list[str]:
    return json.loads((samples / "datasets" / "reply-stems.json").read_bytes())


def rendered(tokenizer: Tokenizer, examples: Examples) -> Examples:
    """As complete prompts, which is what the peers take."""
    return Examples(*(list(map(tokenizer.render, side)) for side in (examples.positive, examples.negative)))


def import_repeng() -> Any:
    np.float_ = np.float64  # repeng 0.4.0 predates NumPy 2
    return repeng


def repeng_entries(examples: Examples) -> list[Any]:
    return list(map(import_repeng().DatasetEntry, examples.positive, examples.negative, strict=True))


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def in_turns(actions: dict[str, Callable[[], object]], rounds: int) -> dict[str, np.ndarray]:
    """Each action's time in each round. They take turns, so that a drift in the machine's speed hits them all."""
    times = np.array([[seconds(action) for action in actions.values()] for _ in range(rounds)])
    return dict(zip(actions, times.T, strict=True))


def spelled(estimate: Estimate) -> str:
    return f"{estimate['value']:.1%} ({estimate['low']:.0%}–{estimate['high']:.0%})"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
