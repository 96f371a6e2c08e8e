"""Trains the bundled vectors and probes: `make library`, or `python vectors/build.py NAME...` for some."""

import logging
import sys
from pathlib import Path

import ggsteer
from ggsteer.library import probes as probe_library
from ggsteer.library import recipes

HERE = Path(__file__).parent
BRIEFLY = ["disgusted", "ethical", "fair", "paranoid", "pig-latin", "power-averse", "surprised"]
FULLY = sorted({path.stem for path in HERE.glob("*.toml")} - {*BRIEFLY, "brief", "honest"})
BUNDLED = [  # a model, its recipes and their effort
    ("HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0", FULLY, 1.0),
    ("HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0", BRIEFLY, 0.6),
    ("HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0", ["brief", "honest"], 0.4),
    ("HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0", ["french", "pirate", "sad"], 0.3),
]


def main(only: list[str]) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ggsteer").setLevel(logging.INFO)
    for source, names, effort in BUNDLED:
        for name in names:
            folder = HERE / source.partition("/")[2].partition(":")[0]
            if not only or name in only or f"{folder.name}/{name}" in only:
                folder.mkdir(exist_ok=True)
                print(f"{folder.name}/{name}", flush=True)
                with ggsteer.load(source) as model:
                    vector = ggsteer.train(model, recipes.load(HERE / f"{name}.toml"), method="distill", effort=effort)
                vector.save(folder / f"{name}.gguf")
    if not only or "probes" in only:
        with ggsteer.load() as model:
            folder = HERE / "probes" / model.info.name.partition("/")[2]
            folder.mkdir(exist_ok=True)
            for name in probe_library.names():
                probe = probe_library.train(model, name)
                probe.save(folder / f"{name}.gguf")
                print(name, probe, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
