"""How much of the three vectors bundled for the 1.7B model survives each quantization. Draws docs/retention.svg."""

from pathlib import Path

import ggsteer
from common import LARGE
from ggsteer.evaluation import report
from ggsteer.evaluation.bench import Setup, bench
from ggsteer.evaluation.measures import prompt_sets

ROOT = Path(__file__).parents[1]
QUANTIZATIONS = ["F16", "Q8_0", "Q4_K_M", "Q3_K_M", "Q2_K"]


def main() -> None:
    series = {}
    for path in sorted((ROOT / "vectors" / LARGE.partition("/")[2]).glob("*.gguf")):
        setup = Setup(ggsteer.Vector.load(path), None, prompt_sets()["general"], [1.0], tokens=32)
        results = bench(setup, QUANTIZATIONS, lambda name: ggsteer.load(f"{LARGE}:{name}", context=1024))
        series[path.stem] = [
            (q["name"], q["bits_per_weight"], q["conditions"][0]["retention"]) for q in results["quantizations"]
        ]
        for (_, _, retention), costs in zip(*(rows for _, rows in report.tables(results)), strict=True):
            print(path.stem, retention, *costs, sep=" | ", flush=True)
    report.retention_figure(series).savefig(ROOT / "docs" / "retention.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
