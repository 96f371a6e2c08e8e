"""List the GGUF models that Ollama, LM Studio and llama.cpp keep here, which -m takes by name; or set your default.

ggsteer models
ggsteer models --default qwen3:8b
"""

from argparse import ArgumentParser, Namespace

from ..core.progress import note
from ..store import installed, models
from ..store.gguf_names import shards_of
from .output import add_json, show_json, show_table


def add_options(parser: ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--default", metavar="MODEL", help="use this name, file or USER/REPO[:QUANT] when none is given"
    )
    choice.add_argument("--no-default", action="store_true", help="go back to ggsteer's own default model")
    add_json(parser)


def run(arguments: Namespace) -> None:
    if arguments.default is not None or arguments.no_default:
        models.set_default(arguments.default)
    else:
        rows = [
            (
                each.name,
                each.program,
                sum(part.stat().st_size for part in shards_of(each.path) if part.exists()),
                each.path,
            )
            for each in installed.models()
        ]
        if arguments.json:
            show_json(
                [{"name": name, "program": by, "bytes": size, "path": str(path)} for name, by, size, path in rows]
            )
        elif rows:
            show_table(["name", "kept by", "GiB"], [[name, by, f"{size / 2**30:.1f}"] for name, by, size, _ in rows])
        else:
            note("Ollama, LM Studio and llama.cpp keep no GGUF model here.")
    note(f"The default model is {models.default()}.")
