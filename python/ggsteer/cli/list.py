"""List the library's vectors and your own dials, which --steer takes by name."""

from argparse import ArgumentParser, Namespace

from ..library import recipes
from ..store import user_dials
from .output import add_json, say, show, show_json


def add_options(parser: ArgumentParser) -> None:
    add_json(parser)


def run(arguments: Namespace) -> None:
    entries = {name: recipes.load(path) for name, path in recipes.files().items()}
    dials = {file: vector.metadata for file in user_dials.all_files() if (vector := user_dials.readable(file))}
    if arguments.json:
        show_json(
            [
                {
                    "name": name,
                    "sentence": recipe.sentence,
                    "against": recipe.against,
                    "bundled_for": [path.parent.name for path in recipes.bundled(name)],
                }
                for name, recipe in entries.items()
            ]
            + [
                {
                    "name": file.stem,
                    "sentence": metadata.sentence,
                    "against": metadata.against,
                    "bundled_for": [],
                    "model": metadata.model,
                    "file": str(file),
                }
                for file, metadata in dials.items()
            ]
        )
        return
    for name, recipe in entries.items():
        show(f"{name:14}{recipe.sentence}" + (f"\n{'-1:':>13} {recipe.against}" if recipe.against else ""))
    say("\nFor a model without a bundled vector, one is trained on first use and then cached.")
    if dials:
        say(f"\nYour own dials, in {user_dials.root()}:")
    for file, metadata in dials.items():
        show(f"{file.stem:13} {metadata.sentence} ({metadata.model})")
