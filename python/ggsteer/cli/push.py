"""Share a dial on the Hugging Face hub, with a card that gives its sentence, model, scores and sample replies.

ggsteer push poet.gguf you/poet --judge "says:The text is a poem." --public
"""

from argparse import ArgumentParser, Namespace

from ..core.errors import Error
from ..core.extras import require_extra
from ..core.progress import note
from ..library import recipes
from ..library.lookup import Lookup, is_in_library
from ..store import hub, shared_dials
from . import model_options
from .output import show
lazy from ..evaluation import card, judges
lazy from ..evaluation.measures import prompt_sets


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("vector", help="a vector's file, or a dial's name")
    parser.add_argument("repository", metavar="USER/REPO", help="made if it is new; its dials for other models stay")
    parser.add_argument("--judge", metavar="KIND:WHAT", help="as for bench; without one, the scores are for facts only")
    parser.add_argument("--prompts", choices=["general", "code"], help="the questions to ask (general)")
    parser.add_argument("--public", action="store_true", help="let anyone see a new repository")
    parser.add_argument("--dry-run", action="store_true", help="print the card's section, and upload nothing")
    model_options.add_model(parser)


def run(arguments: Namespace) -> None:
    require_extra("bench", "push")
    if not hub.is_repository(arguments.repository):
        raise Error(f"A repository is named USER/REPO, not {arguments.repository!r}.")
    if not arguments.dry_run:
        hub.check_logged_in()
    recipe = recipes.load(arguments.vector) if is_in_library(arguments.vector) else None
    if judge := arguments.judge or (recipe.judge if recipe else None):
        judges.concept_judge(judge)
    prompts = prompt_sets()[arguments.prompts or (recipe.prompts if recipe else "general")]
    with model_options.load_model(arguments) as model:
        info, vector = model.info, Lookup(model).vector(arguments.vector)
        if vector.metadata.model_id not in (None, info.identity):
            raise Error(f"This dial was made for {vector.metadata.model}, not {info.name}. Name that with -m or -hf.")
        if vector.metadata.operator or not info.identity:
            raise Error("Only a dial that is added can be pushed, and only for a model that has a final norm.")
        info.check(vector)
        section = card.section(model, vector, judge, prompts)
    if arguments.dry_run:
        show(section)
        return
    vector = vector.described(model=info.name, model_id=info.identity)
    address = shared_dials.push(arguments.repository, vector, info, section, arguments.public)
    unseen = "" if arguments.public else " A new repository is private until you change that in its settings."
    note(f"Pushed to {address}. Use it with --steer {arguments.repository}.{unseen}")
