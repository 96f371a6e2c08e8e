"""Options that several commands share, and what they turn into."""

import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from threading import Thread, Timer
from typing import Any

from ggsteer_convert.files import gguf_kind, user_path

from ..contrast.tables import SIZE_LIMIT, read_text
from ..core.errors import Error
from ..core.files import check_spares_models, check_writable
from ..core.progress import note
from ..core.sampling import DEFAULTS, Sampling, with_defaults
from ..core.steering import Contrast, Part
from ..core.tokenizer import Tokens
from ..core.vector import Vector, check_vector_name, spell_layers
from ..library import specs
from ..library.lookup import is_file
from ..store.hub import is_repository
lazy from ..api import load
lazy from ..model import Model

_SMALL_KINDS = {
    "controlvector": "vector",
    "steeringvector": "vector",
    "probe": "probe",
    "lens": "lens",
    "adapter": "adapter",
}
_SAMPLING_FLAGS = {
    "max_tokens": (["-n", "--n-predict", "--max-tokens"], int, "the most tokens in a reply; -1: no limit"),
    "temperature": (["--temp", "--temperature"], float, "0 takes the likeliest token"),
    "top_k": (["--top-k"], int, "keep the N likeliest tokens; 0: all"),
    "top_p": (["--top-p"], float, "keep the likeliest tokens up to this share; 1: all"),
    "min_p": (["--min-p"], float, "drop tokens below this share of the likeliest; 0: none"),
    "repeat_penalty": (["--repeat-penalty"], float, "divides the logits of recent tokens; 1: off"),
    "frequency_penalty": (["--frequency-penalty"], float, "lowers a token for each recent use"),
    "presence_penalty": (["--presence-penalty"], float, "lowers a token that was used recently"),
    "seed": (["-s", "--seed"], int, "makes sampling repeatable; -1: random"),
}


def add_model(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model (SmolLM2-360M-Instruct at Q4_0 unless you name one)")
    source = group.add_mutually_exclusive_group()
    source.add_argument("-m", "--model", type=Path, metavar="FILE", help="a GGUF file, or a checkpoint's folder")
    source.add_argument("-hf", "--hf-repo", metavar="USER/REPO[:QUANT]", help="a Hugging Face repository")
    group.add_argument(
        "-c",
        "--ctx-size",
        type=int,
        default=4096,
        metavar="N",
        help="tokens of context (%(default)s); 0: the model's own",
    )
    group.add_argument("-t", "--threads", type=int, metavar="N", help="CPU threads; one for each core by default")
    group.add_argument(
        "-ngl", "--n-gpu-layers", type=int, default=-1, metavar="N", help="layers on the GPU; all by default"
    )
    group.add_argument("--rpc", metavar="HOST:PORT,...", help="workers that hold the model's layers")
    group.add_argument(
        "--lora", type=_adapter, action="append", default=[], metavar="FILE[:SCALE]", help="a LoRA adapter"
    )


def _adapter(spec: str) -> tuple[Path, float]:
    match = None if is_file(spec) else re.fullmatch(rf"(.+):({specs.NUMBER})", spec, re.IGNORECASE)
    return (Path(match[1]), float(match[2])) if match else (Path(spec), 1.0)


def model_source(arguments: Namespace) -> Any:
    return arguments.model or arguments.hf_repo


def load_model(arguments: Namespace, source: Any = None) -> Model:
    if arguments.model and not user_path(arguments.model).exists() and is_repository(arguments.model.as_posix()):
        raise Error(f"{arguments.model} does not exist. If it is a Hugging Face repository, give it with -hf.")
    # llama.cpp loads without Python's lock, so what is needed next can be imported meanwhile.
    Thread(target=lambda: list(map(import_module, ["psutil", "ggsteer_convert.foreign"]))).start()
    return load(
        source or model_source(arguments),
        context=arguments.ctx_size,
        threads=arguments.threads,
        gpu_layers=arguments.n_gpu_layers,
        rpc=[endpoint.strip() for endpoint in arguments.rpc.split(",")] if arguments.rpc else (),
        parallel=getattr(arguments, "parallel", None),
        lora=arguments.lora,
    )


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
    group = parser.add_argument_group("sampling")
    defaults: dict[str, Any] = dict(DEFAULTS)
    for name, (flags, kind, meaning) in _SAMPLING_FLAGS.items():
        default = "" if defaults[name] is None else " (%(default)s)"
        group.add_argument(*flags, dest=name, type=kind, default=defaults[name], metavar="N", help=meaning + default)
    add_model(parser)


def rules(arguments: Namespace, model: Model) -> list[Part]:
    return model.parts(arguments.steer)


def steering(arguments: Namespace, model: Model) -> list[Part]:
    """The `rules`, with the contrast that `add_generation` adds."""
    sides = arguments.contrast
    return rules(arguments, model) + ([Contrast(sides[0], sides[1], arguments.contrast_strength)] if sides else [])


def sampling(arguments: Namespace) -> Sampling:
    given: Any = {name: getattr(arguments, name) for name in _SAMPLING_FLAGS}
    given.update({name: None for name in ("max_tokens", "seed") if given[name] == -1})
    return with_defaults(given)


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
