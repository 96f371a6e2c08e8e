"""Naming a dial that a user trains in the chat or through the server."""

from collections.abc import Collection

from ..backends.interface import Backend
from ..store import user_dials
from ..store.names import numbered, short_name, slug
from ..training.recipe import Recipe
from . import recipes


def free_name(model: Backend, recipe: Recipe, wanted: str | None = None, taken: Collection[str] = ()) -> str:
    """One that means no other dial. The library's own recipe may have its name."""
    others = {*taken, *user_dials.files(model.info.metadata())}
    others |= {name for name in recipes.files() if recipes.load(name) != recipe}
    return next(
        name for name in numbered(short_name(slug(wanted) if wanted else recipe.sentence)) if name not in others
    )
