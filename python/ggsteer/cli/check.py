"""Say what works on a model, and how much time and memory training will need.

ggsteer check -m model.gguf
ggsteer check -hf user/repo:Q4_K_M --device cpu --json
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from . import model_options, options
from .output import add_json, show, show_json
lazy from ..evaluation.checkup import check


def add_options(parser: ArgumentParser) -> None:
    options.add_device(parser)
    add_json(parser)
    model_options.add_model(parser)


def run(arguments: Namespace) -> None:
    with model_options.load_model(arguments) as model:
        info, weights = model.info, model.weights
        if arguments.json:
            described = {"model": info.name, "architecture": info.architecture, "quantization": weights.quantization}
            features = list(map(asdict, check(model, arguments.device)))
            show_json({**described, "layers": info.blocks, "width": info.width, "features": features})
            return
        show(
            f"{info.name}: {info.architecture}, {weights.quantization}, {weights.size / 2**30:.1f} GiB, "
            f"{info.blocks} layers of width {info.width}"
        )
        for finding in check(model, arguments.device):
            show(f"{finding.feature:26}{'yes' if finding.works else 'no':5}{finding.detail}")
