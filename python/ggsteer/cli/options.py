"""Options that several commands share, and what they turn into."""

import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from pathlib import Path
from threading import Timer

from ggsteer_convert.files import gguf_kind

from ..contrast.tables import SIZE_LIMIT, read_text
from ..core.errors import Error
from ..core.files import check_spares_models, check_writable
from ..core.progress import note
from ..core.prompts import Tokens
from ..core.sampling import NUMBERS, USUAL_ANSWER, Sampling, checked
from ..core.steering import Contrast, Part
from ..core.vector import Vector, check_vector_name, spell_layers
from ..library import specs
from ..library.lookup import is_file
from .model_options import add_model, json_object
lazy from ..model import Model

_SMALL_KINDS = {
    "controlvector": "vector",
    "steeringvector": "vector",
    "probe": "probe",
    "lens": "lens",
    "adapter": "adapter",
}


def add_steering(parser: ArgumentParser, required: bool = False, known: str = specs.OPTIONS) -> None:
    parser.add_argument(
        "--steer",
        "--control-vector",
        action="append",
        default=[],
        required=required,
        metavar="NAME_OR_PATH[:STRENGTH][:OPTION]",
        help=f"a dial to apply; may be repeated. Options: {known}",
    )


def add_generation(parser: ArgumentParser) -> None:
    add_steering(parser)
    parser.add_argument("--contrast", nargs=2, metavar=("FOR", "AGAINST"), help="steer by two versions of each prompt")
    parser.add_argument(
        "--contrast-strength", type=float, default=Contrast.strength, metavar="S", help="of --contrast (%(default)s)"
    )
    parser.add_argument("-sys", "--system-prompt", metavar="TEXT", help="a system prompt, in place of the model's own")
    add_sampling(parser, f"{USUAL_ANSWER}, after any thought")
    add_model(parser)


def add_sampling(parser: ArgumentParser, usual_limit: str) -> None:
    add = parser.add_argument_group("sampling (the defaults are the model's own, or else llama.cpp's)").add_argument
    meaning = f"the most tokens in a reply; -1: no limit ({usual_limit})"
    add("-n", "--n-predict", "--max-tokens", dest="max_tokens", type=int, metavar="N", help=meaning)
    add("-s", "--seed", type=int, metavar="N", help="makes sampling repeatable; -1: random")
    for name, number in NUMBERS.items():
        flags = filter(None, [number.flag, f"--{name.replace('_', '-')}"])
        add(*flags, dest=name, type=type(number.high), metavar="N", help=number.meaning)
    meaning = "a text that DRY does not look across; may be repeated"
    add("--dry-sequence-breaker", dest="dry_sequence_breakers", action="append", metavar="TEXT", help=meaning)
    add("--samplers", type=lambda text: text.split(";"), metavar="A;B;...", help="the samplers to use, in order")
    add("--grammar", metavar="GBNF", help="rules that the reply must follow")
    add("--grammar-file", type=Path, metavar="FILE", help="a file that holds them")
    add("-j", "--json-schema", type=json_object, metavar="JSON", help="a schema that the answer must fit")
    meaning = "a text that ends the reply; may be repeated"
    add("-r", "--reverse-prompt", "--stop", dest="stop", action="append", metavar="TEXT", help=meaning)


def rules(arguments: Namespace, model: Model) -> list[Part]:
    return model.parts(arguments.steer)


def steering(arguments: Namespace, model: Model) -> list[Part]:
    """The `rules`, with the contrast that `add_generation` adds."""
    return rules(arguments, model) + contrast(arguments)


def contrast(arguments: Namespace) -> list[Part]:
    sides = arguments.contrast
    return [Contrast(sides[0], sides[1], arguments.contrast_strength)] if sides else []


def sampling(arguments: Namespace) -> Sampling:
    given = {
        name: value
        for name, value in vars(arguments).items()
        if name in Sampling.__optional_keys__ and value is not None
    }
    given.update({name: None for name in ("max_tokens", "seed") if given.get(name) == -1})
    given["stop"] = list(filter(None, given.get("stop", ()))) or None
    if arguments.grammar_file:
        given["grammar"] = read_text(arguments.grammar_file, "a grammar")
    return checked(given)


def add_prompt(parser: ArgumentParser, raw: str = "continue the text, with no chat template") -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", metavar="TEXT", help="the prompt; text on standard input follows it")
    source.add_argument("-f", "--file", type=Path, metavar="FILE", help="a file that holds the prompt")
    parser.add_argument("--raw", action="store_true", help=raw)


def add_text(parser: ArgumentParser) -> None:
    """For the commands that look at a text rather than answer it."""
    add_prompt(parser, raw="read the text as it is (the default)")
    parser.add_argument("--chat", action="store_true", help="read it as a message, in the chat template")


def text_tokens(arguments: Namespace, model: Model, text: str) -> Tokens:
    if arguments.chat and arguments.raw:
        raise Error("Give --chat or --raw, not both.")
    return model.tokenizer.encode_chat(text) if arguments.chat else model.tokenizer.encode(text)


def prompt(arguments: Namespace) -> str:
    """What is piped in follows the prompt that -p or -f gives, after an empty line."""
    given = read_text(arguments.file, "a prompt") if arguments.file else ""
    texts = [text if arguments.raw else text.strip() for text in (given, _piped(arguments.file)) if text.strip()]
    if arguments.prompt is None and not texts:
        raise Error("Give a prompt with -p, in a file with -f, or on standard input.")
    return "\n\n".join(filter(None, [arguments.prompt, *texts]))


def _piped(already_read: Path | None) -> str:
    if sys.stdin is None or sys.stdin.isatty() or not sys.stdin.readable():
        return ""
    with suppress(OSError):  # it need not be a file
        if already_read and os.path.samestat(already_read.stat(), os.fstat(sys.stdin.fileno())):
            return ""
    hint = Timer(5, note, ["Waiting for standard input to end. To give none, add < /dev/null."])
    hint.start()
    try:
        return sys.stdin.read(SIZE_LIMIT)
    finally:
        hint.cancel()


def check_sentence(sentence: str | None) -> None:
    if sentence and is_file(sentence) and Path(sentence).suffix:
        raise Error(f"{sentence} is a file, not a sentence. Give a data set with --data, or a recipe with --recipe.")


def add_output(parser: ArgumentParser, what: str, required: bool = True) -> None:
    parser.add_argument("-o", "--output", type=Path, required=required, metavar="FILE", help=what)


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="PyTorch's: cpu, cuda or mps; the fastest by default")


def add_seed(parser: ArgumentParser) -> None:
    parser.add_argument("-s", "--seed", type=int, default=0, metavar="N", help="the same seed gives the same result")


def check_needs(arguments: Namespace, **needs: str) -> None:
    """Each of these options goes only with the one that it names."""
    for option, needed in needs.items():
        if getattr(arguments, option) and getattr(arguments, needed) is None:
            raise Error(f"--{option.replace('_', '-')} goes with {'a sentence' if needed == 'sentence' else '--data'}.")


def check_output(output: Path, *inputs: str | os.PathLike[str] | None, kind: str = "vector") -> None:
    """Before the work starts, and so that a slip of the hand does not overwrite what is being read."""
    check_writable(output)
    for source in inputs:
        if source and output.exists() and Path(source).exists() and output.samefile(source):
            raise Error(f"{output} is also an input. Write to another file.")
    if kind != "model":
        check_spares_models(output)
    if kind == "vector":
        check_vector_name(output)
    existing = _SMALL_KINDS.get(gguf_kind(output) or "", kind)
    if existing != kind:
        raise Error(f"The {existing} in {output} would be lost. Write the {kind} to another file, or delete it first.")


def save(vector: Vector, output: Path) -> None:
    vector.save(output)
    note(f"Wrote {output}: layers {spell_layers(vector.layers)}, {vector.width} wide.")
    if 0 in vector.directions:
        note(
            "Stock llama.cpp cannot steer layer 0, so a GGUF keeps that direction under a key that only ggsteer reads."
        )
    if vector.metadata.operator == "remove":
        note("This vector is meant to be projected out. ggsteer does so; stock llama.cpp would add it.")


def numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError as fault:
        raise ArgumentTypeError(f"{text!r} is not a list of numbers such as -1,0,1") from fault
