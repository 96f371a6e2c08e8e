"""Say what works on a model and on your devices, and how much time and memory training will need.

ggsteer check -m model.gguf
ggsteer check -hf user/repo:Q4_K_M --device cpu --json
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from . import model_options, options
from .output import add_json, show, show_json
lazy from ..evaluation.checkup import check, system


def add_options(parser: ArgumentParser) -> None:
    options.add_device(parser)
    add_json(parser)
    model_options.add_model(parser)


def run(arguments: Namespace) -> None:
    with model_options.load_model(arguments) as model:
        info, weights, machine = model.info, model.weights, system(model, arguments.device)
        findings = check(model, model.backend.on_cpu, arguments.device)
        if arguments.json:
            described = {"model": info.name, "architecture": info.architecture, "quantization": weights.quantization}
            sizes = {"layers": info.blocks, "width": info.width}
            show_json({**described, **sizes, "system": machine, "features": list(map(asdict, findings))})
            return
        show(
            f"{info.name}: {info.architecture}, {weights.quantization}, {weights.size / 2**30:.1f} GiB, "
            f"{info.blocks} layers of width {info.width}"
        )
        for part, description in machine.items():
            show(f"{part:26}{description}")
        for finding in findings:
            show(f"{finding.feature:26}{'yes' if finding.works else 'no':5}{finding.detail}")
