"""Show what the cache holds, or clear it. Your own dials and the Hugging Face cache are not part of it.

ggsteer cache
ggsteer cache --clear
"""

from argparse import ArgumentParser, Namespace

from ..core.progress import note
from ..store import cache, user_dials
from .output import add_json, show_json, show_table


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete it all; each entry is made again when needed")
    add_json(parser)


def run(arguments: Namespace) -> None:
    sizes = cache.sizes()
    if arguments.clear:
        user_dials.all_files()  # moves out any that an earlier version kept here
        cache.clear()
    elif arguments.json:
        show_json(sizes)
    elif sizes:
        show_table(["entry", "MiB"], [[name, f"{size / 2**20:,.1f}"] for name, size in sizes.items()])
    note(f"{'Freed ' * arguments.clear}{sum(sizes.values()) / 2**20:,.1f} MiB in {cache.path()}.")
