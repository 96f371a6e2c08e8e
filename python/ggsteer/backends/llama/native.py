"""The one llama.cpp in this process, which llama-cpp-python loaded, and the ggml under it."""

import ctypes
import os
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp import llama_cpp as bindings

from ...core.errors import Error
from . import _tap


@cache
def address(name: str) -> int:
    # A library's handle also finds the symbols of those that it links, except on Windows.
    linked = ["ggml", "ggml-base"] if sys.platform == "win32" else []
    for library in [bindings._lib, *(bindings.load_shared_library(part, bindings._base_path) for part in linked)]:
        if hasattr(library, name):
            return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    raise Error(f"This build of llama-cpp-python ({llama_cpp.__version__}) lacks {name}. Install the required version.")


def function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)(address(name))


@cache
def ggml() -> _tap.Ggml:
    """Also starts llama.cpp, on first use."""
    table = _tap.Ggml(address)
    if not os.environ.get("GGSTEER_VERBOSE"):
        _tap.install_log(address)
    with Quiet():
        llama_cpp.llama_backend_init()
    return table


@cache
def bridge() -> Any:
    """The module of _bridge.pyi. It calls a library that llama-cpp-python installs beside its package."""
    ggml()
    found = sorted(Path(llama_cpp.__file__).parents[1].glob("lib*/libllama-common.*"))
    try:
        ctypes.CDLL(bindings._lib._name, ctypes.RTLD_GLOBAL)
        ctypes.CDLL(str(found[0]), ctypes.RTLD_GLOBAL)
        module = import_module("._bridge", __package__)
    except (IndexError, OSError, ImportError) as fault:
        raise Error(
            f"This build of llama-cpp-python has no libllama-common that fits ggsteer ({fault}). Build it from source: "
            f"pip install --force-reinstall --no-deps --no-binary :all: llama-cpp-python=={llama_cpp.__version__}"
        ) from fault
    if not os.environ.get("GGSTEER_VERBOSE"):
        module.silence()
    return module


def builtin_templates() -> list[str]:
    names = (ctypes.c_char_p * llama_cpp.llama_chat_builtin_templates(None, 0))()
    llama_cpp.llama_chat_builtin_templates(names, len(names))
    return [name.decode() for name in names]


class Quiet:
    """Holds back llama.cpp's log. Afterwards, `reason` is the first error that it logged."""

    _errors = b""

    def __enter__(self) -> Quiet:
        _tap.hold_log()
        return self

    def __exit__(self, *exception: object) -> None:
        self._errors = _tap.release_log()

    @property
    def reason(self) -> str:
        return (
            self._errors.decode(errors="replace").partition("\n")[0].split(": ", 1)[-1].rstrip(". ")
            or "no reason given"
        )
