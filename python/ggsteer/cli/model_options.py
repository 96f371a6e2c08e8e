"""The options that choose a model and say how to run it, which nearly every command has."""

import json
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from importlib import import_module
from pathlib import Path
from threading import Thread
from typing import Any, get_args

from ggsteer_convert.files import user_path

from ..contrast.tables import read_text
from ..core.errors import Error
from ..core.sampling import Reasoning
from ..library import specs
from ..library.lookup import is_file
from ..store.hub import is_repository
lazy from ..api import load
lazy from ..model import Model

_AS_GIVEN = """threads gpu_layers lora reasoning reasoning_budget chat_template_kwargs tensor_split n_cpu_moe
cache_type_k cache_type_v flash_attn fit_target fit_ctx parallel"""


def add_model(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model (SmolLM2-360M-Instruct at Q4_0 unless you name one, or set a default)")
    source, add = group.add_mutually_exclusive_group(), group.add_argument
    meaning = "a GGUF file, a checkpoint's folder, or a name from `ggsteer models`"
    source.add_argument("-m", "--model", type=Path, metavar="FILE", help=meaning)
    source.add_argument("-hf", "--hf-repo", metavar="USER/REPO[:QUANT]", help="a Hugging Face repository")
    add("-hff", "--hf-file", metavar="FILE", help="the GGUF file to take from it")
    add("--hf-revision", metavar="REVISION", help="its branch, tag or commit")
    add("--lora", type=_adapter, action="append", default=[], metavar="FILE[:SCALE]", help="a LoRA adapter")

    group = parser.add_argument_group("chat template")
    template, add = group.add_mutually_exclusive_group(), group.add_argument
    template.add_argument("--chat-template", metavar="TEMPLATE", help="Jinja, or the name of one of llama.cpp's")
    template.add_argument("--chat-template-file", type=Path, metavar="FILE", help="a file that holds one")
    add("--chat-template-kwargs", type=json_object, metavar="JSON", help="an object with more variables for it")
    add("-rea", "--reasoning", choices=get_args(Reasoning), help="whether the model thinks first; auto: if it can")
    add("--reasoning-budget", type=int, metavar="N", help="the most tokens in a thought; -1: no limit")

    add = parser.add_argument_group("memory and devices").add_argument
    add("-c", "--ctx-size", type=int, metavar="N", help="tokens of context, fitted by default; 0: the model's own")
    add("-t", "--threads", type=int, metavar="N", help="CPU threads; one for each core by default")
    add("-ngl", "--n-gpu-layers", dest="gpu_layers", type=int, metavar="N", help="layers on the GPU; as many as fit")
    add("--rpc", metavar="HOST:PORT,...", help="workers that hold the model's layers")
    add("-ts", "--tensor-split", type=_shares, metavar="A,B,...", help="each device's share of the layers")
    add("-ncmoe", "--n-cpu-moe", type=int, metavar="N", help="keep the experts of the first N layers on the CPU")
    meaning = "keep the tensors whose names match in that buffer, such as CPU or CUDA0"
    add(
        "-ot",
        "--override-tensor",
        type=_overrides,
        action="extend",
        default=[],
        metavar="PATTERN=BUFFER,...",
        help=meaning,
    )
    add("-ctk", "--cache-type-k", type=str.lower, metavar="TYPE", help="the type of cached keys, such as q8_0 (f16)")
    add("-ctv", "--cache-type-v", type=str.lower, metavar="TYPE", help="the type of cached values (f16)")
    add("-fa", "--flash-attn", choices=["on", "off", "auto"], help="whether to use flash attention (auto)")
    add("-fitt", "--fit-target", type=int, metavar="MIB", help="memory to leave free on each device (1024)")
    meaning = "the least context that fitting may choose, and the context without a GPU (%(default)s)"
    add("-fitc", "--fit-ctx", type=int, default=4096, metavar="N", help=meaning)


def model_source(arguments: Namespace) -> Any:
    return arguments.model or arguments.hf_repo


def load_model(arguments: Namespace, source: Any = None) -> Model:
    """With a `source`, that file in place of the one that the options name."""
    if arguments.model and not user_path(arguments.model).exists() and is_repository(arguments.model.as_posix()):
        raise Error(f"{arguments.model} does not exist. If it is a Hugging Face repository, give it with -hf.")
    _import_bindings()
    # llama.cpp loads without Python's lock, so what is needed next can be imported meanwhile.
    Thread(target=lambda: list(map(import_module, ["psutil", "ggsteer_convert.foreign"]))).start()
    given = {name: value for name in _AS_GIVEN.split() if (value := getattr(arguments, name, None)) is not None}
    return load(
        source or model_source(arguments),
        file=None if source else arguments.hf_file,
        revision=None if source else arguments.hf_revision,
        context=arguments.ctx_size,
        rpc=[endpoint.strip() for endpoint in arguments.rpc.split(",")] if arguments.rpc else (),
        chat_template=chat_template(arguments),
        override_tensor=dict(arguments.override_tensor),
        **given,
    )


def _import_bindings() -> None:
    """Half of llama-cpp-python's imports are for its own high-level API. Only a program may set this for itself."""
    usual = sys.get_lazy_imports()
    sys.set_lazy_imports("all")
    try:
        import_module("llama_cpp")
    finally:
        sys.set_lazy_imports(usual)


def chat_template(arguments: Namespace) -> str | None:
    file = arguments.chat_template_file
    return read_text(file, "a chat template") if file else arguments.chat_template


def json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError) as fault:
        raise ArgumentTypeError(f"{text!r:.60} is not a JSON object") from fault


def _adapter(spec: str) -> tuple[Path, float]:
    match = None if is_file(spec) else re.fullmatch(rf"(.+):({specs.NUMBER})", spec, re.IGNORECASE)
    return (Path(match[1]), float(match[2])) if match else (Path(spec), 1.0)


def _shares(text: str) -> list[float]:
    if not re.fullmatch(rf"{specs.NUMBER}([,/]{specs.NUMBER})*", text):
        raise ArgumentTypeError(f"{text!r} is not a list of shares such as 3,1")
    return list(map(float, re.split("[,/]", text)))


def _overrides(text: str) -> list[tuple[str, str]]:
    entries = [entry.rpartition("=") for entry in text.split(",")]
    if not all(map(all, entries)):
        raise ArgumentTypeError(f"{text!r} is not PATTERN=BUFFER, such as exps=CPU")
    return [(pattern, buffer) for pattern, _, buffer in entries]
