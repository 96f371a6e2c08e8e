"""Programs that follow the released docs, and files that a release wrote, go on working."""

import json
import shlex
import tomllib
from argparse import _SubParsersAction
from dataclasses import asdict
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

import ggsteer
from ggsteer.cli import COMMANDS, parser
from serving import serving
from tiny import random_vector

RELEASED = Path(__file__).with_name("released")
DOCS = tomllib.loads((RELEASED / "docs.toml").read_text("utf-8"))


@pytest.mark.parametrize("page", DOCS["python"])
def test_python_examples(page, capsys):
    exec(DOCS["python"][page], {})
    assert capsys.readouterr().out.strip()


def test_commands_and_flags():
    def flags(command):
        for action in command._actions:
            yield from action.option_strings
            for each in action.choices.values() if isinstance(action, _SubParsersAction) else ():
                yield from flags(each)

    for line in DOCS["commands"]:
        arguments = shlex.split(line, comments=True)[1:]
        assert parser(arguments).parse_args(arguments).run.__module__.startswith("ggsteer.cli.")
    known = {flag for name in COMMANDS for flag in flags(parser([name]))}
    assert set(DOCS["flags"].split()) <= known


@pytest.mark.parametrize("name", DOCS["names"].split())
def test_names(model, name):
    import_module("ggsteer.contrast.stimuli")
    owner, _, path = name.partition(".")
    assert attrgetter(path)({"ggsteer": ggsteer, "model": model}[owner]) is not None


def test_routes(checkpoint, tmp_path):
    random_vector(0).save(tmp_path / "up.gguf")
    with serving("-m", f"{checkpoint}:F16", "--vector", tmp_path / "up.gguf") as server:
        for method, path in map(str.split, DOCS["routes"]):  # a body with nothing in it is bad, not lost
            assert server.call(path, {} if method == "POST" else None)[0] == (400 if method == "POST" else 200), path


def test_files_of_format_1():
    """Version 0.1.0 wrote them, and what it read back from them."""
    folder = RELEASED / "format-1"
    expected = json.loads((folder / "contents.json").read_bytes())
    vector = ggsteer.Vector.load(folder / "vector.gguf")
    probe, lens = ggsteer.Probe.load(folder / "probe.gguf"), ggsteer.Lens.load(folder / "lens.gguf")
    hidden = np.arange(4, dtype=np.float32)
    found = {
        "vector": {str(layer): direction.tolist() for layer, direction in vector.directions.items()},
        "probe": {
            "chosen": [probe.layer, probe.read, probe.tested, probe.framing.role, probe.framing.amount_of],
            "layers": [
                [layer, fit.reading.direction.tolist(), fit.reading.bias, fit.accuracy, fit.auroc]
                for layer, fit in probe.by_layer.items()
            ],
        },
        "lens": [lens.translate(layer, hidden).tolist() for layer in range(3)],
        "metadata": [asdict(each.metadata) for each in (vector, probe, lens)],
    }
    assert found == expected
