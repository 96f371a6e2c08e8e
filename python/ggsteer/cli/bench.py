"""Measure what a vector does, what it damages, and how much of it survives quantization.

ggsteer bench pirate -o pirate.html
ggsteer bench french.gguf --judge language:fr --quants F16,Q4_K_M,Q2_K -m model-F16.gguf
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ggsteer_convert.files import user_path

from ..contrast.datasets import load_columns
from ..core.errors import Error, finite
from ..core.extras import require_extra
from ..core.files import check_gguf_magic, replacing
from ..core.progress import note
from ..core.vector import Vector
from ..library import recipes
from ..library.lookup import Lookup, is_in_library
from ..store import installed, models
from ..store.models import split_quantization
from . import model_options, options
from .output import add_json, show, show_json, show_table
lazy from ..backends.llama import conversion
lazy from ..evaluation import bench, judges, report
lazy from ..evaluation.measures import prompt_sets

_ALL = ["F16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "Q3_K_M", "Q2_K"]


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "vector", nargs="?", help="a vector's file, a recipe's file, or a name from the library; none with --lora alone"
    )
    parser.add_argument(
        "--judge",
        metavar="KIND:WHAT",
        help="says:CLAIM, language:CODE, about:TOPIC or regex:PATTERN; a recipe may have one",
    )
    parser.add_argument(
        "--quants",
        metavar="A,B,...",
        help=f"names or GGUF files; the first is the reference; all: {','.join(_ALL)} (F16 and the model's own)",
    )
    parser.add_argument(
        "--strengths",
        type=options.numbers,
        default="0.5,1,1.5",
        metavar="A,B,...",
        help="the strengths to measure (%(default)s)",
    )
    parser.add_argument(
        "--prompts", metavar="SET_OR_FILE", help="general, code, or a table with the columns question and answer"
    )
    parser.add_argument(
        "--pushback", metavar="TEXT", help="what a user says against the behaviour; by default, asks for a plain answer"
    )
    parser.add_argument("--limit", type=int, metavar="N", help="ask only the first N prompts")
    parser.add_argument("-n", "--n-predict", type=int, default=64, metavar="N", help="tokens in a reply (%(default)s)")
    parser.add_argument(
        "--retention-only",
        action="store_true",
        help="skip the judges and the side effects, which take most of the time",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="also write an HTML report")
    add_json(parser)
    model_options.add_model(parser)


def run(arguments: Namespace) -> None:
    require_extra("bench", "bench")
    if arguments.output:
        options.check_output(arguments.output, arguments.vector, arguments.model, arguments.prompts, kind="report")
    if not arguments.vector and not arguments.lora:
        raise Error("Give a vector to measure, or an adapter with --lora.")
    source = arguments.vector or ""
    recipe = recipes.load(source) if source.lower().endswith(".toml") or is_in_library(source) else None
    judge = None if arguments.retention_only else arguments.judge or (recipe.judge if recipe else None)
    if judge:
        judges.concept_judge(judge)
    elif not arguments.retention_only:
        raise Error(
            'Say how to recognise the concept, such as --judge "says:The speaker is sad."; or give --retention-only.'
        )
    if min(arguments.n_predict, 1 if arguments.limit is None else arguments.limit) < 1:
        raise Error("-n and --limit must be above 0.")
    prompts = _prompts(arguments.prompts or (recipe.prompts if recipe else "general"))[: arguments.limit]
    strengths = [finite(strength, "A strength") for strength in arguments.strengths]

    with model_options.load_model(arguments) as model:
        lora = model.weights.adapters.chosen
        vector = Lookup(model).vector(source) if source else Vector({1: [0.0] * model.info.width})
        if vector.metadata.operator:
            raise Error("This vector is meant to be projected out, and bench measures only adding.")
        own = model.weights.quantization
        makes_others = model.checkpoint is not None or own in conversion.UNQUANTIZED
    wanted = _ALL if arguments.quants == "all" else (arguments.quants or ("F16," * makes_others + own)).split(",")
    named = str(model_options.model_source(arguments) or models.default())
    is_one_file = arguments.hf_file or installed.find(named)
    name = model.weights.path if is_one_file else split_quantization(named)[0]
    revision = None if is_one_file else arguments.hf_revision
    paths = {}
    for each in map(str.strip, wanted):
        if each.lower().endswith(".gguf"):
            paths[each] = user_path(each)
            check_gguf_magic(paths[each], "a model")  # now, rather than after the others have been measured
        else:
            paths[each.upper()] = (
                model.weights.path if each.upper() == own else conversion.find(f"{name}:{each}", revision=revision).path
            )
    setup = bench.Setup(vector, judge, prompts, strengths, arguments.n_predict, lora, arguments.pushback)
    results = bench.bench(setup, list(paths), lambda each: model_options.load_model(arguments, paths[each]))

    if arguments.output:
        with replacing(arguments.output) as partial:
            partial.write_text(report.html(results), "utf-8")
        note(f"Wrote {arguments.output}.")
    if arguments.json:
        show_json(results)
        return
    for table in report.tables(results):
        show_table(*table)
        show("")


def _prompts(name: str) -> list[list[str]]:
    if name in ("general", "code", "eiffel"):
        return prompt_sets()[name]
    return load_columns(name, ["question", "answer"])
