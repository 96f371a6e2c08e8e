"""List the library's vectors and your own dials, which --steer takes by name."""

from argparse import ArgumentParser, Namespace

from .. import user_dials
from ..training import recipes
from .output import add_json, say, show, show_json


def add_options(parser: ArgumentParser) -> None:
    add_json(parser)


def run(arguments: Namespace) -> None:
    entries = {name: recipes.Recipe.load(path) for name, path in recipes.library().items()}
    dials = {file: vector.facts for file in user_dials.all_files() if (vector := user_dials.readable(file))}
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
                    "sentence": facts.sentence,
                    "against": facts.against,
                    "bundled_for": [],
                    "model": facts.model,
                    "file": str(file),
                }
                for file, facts in dials.items()
            ]
        )
        return
    for name, recipe in entries.items():
        show(f"{name:14}{recipe.sentence}" + (f"\n{'-1:':>13} {recipe.against}" if recipe.against else ""))
    say("\nFor a model without a bundled vector, one is trained on first use and then cached.")
    if dials:
        say(f"\nYour own dials, in {user_dials.root()}:")
    for file, facts in dials.items():
        show(f"{file.stem:13} {facts.sentence} ({facts.model})")
