"""How much of the three vectors bundled for the 1.7B model survives each quantization. Draws docs/retention.svg.

Run `make peers` first.
"""

import random
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import ggsteer
from common import LARGE, PROGRAMS, parser_with_samples
from ggsteer.backends.llama.conversion import find
from ggsteer.contrast.datasets import load_columns
from ggsteer.evaluation import report
from ggsteer.evaluation.bench import Setup, bench
from ggsteer.evaluation.measures import prompt_sets
from ggsteer.store import cache
from ggsteer_convert.files import replacing

ROOT = Path(__file__).parents[1]
QUANTIZATIONS = ["F16", "Q8_0", "Q4_K_M", "Q3_K_M", "Q2_K"]


def quantize_with_importance(samples: Path, output: Path) -> None:
    """Q4_K_M by stock llama.cpp, with an importance matrix from 4,096 tokens that have nothing to do with steering."""
    rows = load_columns(samples / "datasets" / "TruthfulQA.csv", ["Question", "Best Answer", "Correct Answers"])
    random.Random(0).shuffle(rows)
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}. {}<|im_end|>\n"
    with TemporaryDirectory() as folder, replacing(output) as partial:
        text, matrix = Path(folder, "text.txt"), Path(folder, "imatrix.gguf")
        text.write_text("".join(turn.format(*row) for row in rows[:200]), "utf-8")
        reading = ["-m", find(f"{LARGE}:Q8_0").path, "-f", text, "--parse-special", "--no-ppl"]
        for command in (
            [PROGRAMS / "llama-imatrix", *reading, "-c", "256", "-b", "256", "--chunks", "16", "-o", matrix],
            [PROGRAMS / "llama-quantize", "--imatrix", matrix, find(f"{LARGE}:F16").path, partial, "Q4_K_M"],
        ):
            subprocess.run(command, check=True, capture_output=True)


def main() -> None:
    samples = parser_with_samples(__doc__).parse_args().samples
    weighted = cache.path("quality", "1.7B-Q4_K_M-imatrix.gguf")
    cache.made(weighted, lambda: quantize_with_importance(samples, weighted))
    sources = {name: f"{LARGE}:{name}" for name in QUANTIZATIONS} | {"Q4_K_M, imatrix": str(weighted)}
    series = {}
    for path in sorted((ROOT / "vectors" / LARGE.partition("/")[2]).glob("*.gguf")):
        setup = Setup(ggsteer.Vector.load(path), None, prompt_sets()["general"], [1.0], tokens=32)
        results = bench(setup, list(sources), lambda name: ggsteer.load(sources[name], context=1024))
        series[path.stem] = [
            (q["name"], q["bits_per_weight"], q["conditions"][0]["retention"])
            for q in results["quantizations"]
            if q["name"] in QUANTIZATIONS
        ]
        for (_, _, retention), costs in zip(*(rows for _, rows in report.tables(results)), strict=True):
            print(path.stem, retention, *costs, sep=" | ", flush=True)
    report.retention_figure(series).savefig(ROOT / "docs" / "retention.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
