"""List the library's vectors, which --steer takes by name."""

from argparse import ArgumentParser, Namespace

from ..training import recipes
from .output import add_json, say, show, show_json


def add_options(parser: ArgumentParser) -> None:
    add_json(parser)


def run(arguments: Namespace) -> None:
    entries = {name: recipes.Recipe.load(path) for name, path in recipes.library().items()}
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
        )
        return
    for name, recipe in entries.items():
        show(f"{name:14}{recipe.sentence}" + (f"\n{'-1:':>13} {recipe.against}" if recipe.against else ""))
    say("\nFor a model without a bundled vector, one is trained on first use and then cached.")
