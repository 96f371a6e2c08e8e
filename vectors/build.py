"""Trains the bundled vectors and probes: `make library`, or `python vectors/build.py [MODEL/]NAME...` for some."""

import logging
import sys
from pathlib import Path

import ggsteer
from ggsteer.library import probes as probe_library
from ggsteer.library import recipes

HERE = Path(__file__).parent
FOR_WORK = ["candid", "no-slop", "think-less"]
BUNDLED = {
    "HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0": sorted({path.stem for path in HERE.glob("*.toml")} - {*FOR_WORK}),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0": ["french", "pirate", "sad"],
    "HuggingFaceTB/SmolLM3-3B:Q4_K_M": FOR_WORK,
}


def main(only: list[str]) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ggsteer").setLevel(logging.INFO)
    for source, names in BUNDLED.items():
        for name in names:
            folder = HERE / source.partition("/")[2].partition(":")[0]
            if not only or name in only or f"{folder.name}/{name}" in only:
                folder.mkdir(exist_ok=True)
                print(f"{folder.name}/{name}", flush=True)
                with ggsteer.load(source) as model:
                    vector = ggsteer.train(model, recipes.load(HERE / f"{name}.toml"))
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
