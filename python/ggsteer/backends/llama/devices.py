"""llama.cpp's devices, on this machine and behind its RPC back end."""

import ctypes
import os
import re
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import llama_cpp
lazy import psutil

from ...core.errors import Error
from .native import Quiet, function, ggml

_CPU, _GPU, _INTEGRATED_GPU = 0, 1, 2


def default_threads() -> int:
    """One for each physical core that this process may use; more only get in each other's way."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(psutil.cpu_count(logical=False) or allowed, allowed)


def local_gpus() -> list[int]:
    return _local(_GPU) or _local(_INTEGRATED_GPU)


def remote(endpoints: Sequence[str]) -> list[int]:
    """The workers' devices. They are not registered with ggml, so no other model picks them up."""
    devices = []
    for endpoint in endpoints:
        _check(endpoint)
        with Quiet():
            worker = _rpc_function("ggml_backend_rpc_add_server", c_void_p, c_char_p)(endpoint.encode())
        if not worker:
            raise Error(f"No llama.cpp worker of this version answers at {endpoint}. Start one with `ggsteer worker`.")
        count = function("ggml_backend_reg_dev_count", c_size_t, c_void_p)(worker)
        devices += [function("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)(worker, i) for i in range(count)]
    return devices


def described(device: int) -> str:
    """Such as "CUDA0 (NVIDIA H100)"."""
    name, kind = (function(f"ggml_backend_dev_{each}", c_char_p, c_void_p)(device) for each in ("name", "description"))
    return f"{name.decode()} ({kind.decode()})"


def buffer_type(name: str, devices: Sequence[int]) -> int:
    """Of the CPU or one of these devices."""
    kinds = map(function("ggml_backend_dev_buffer_type", c_void_p, c_void_p), [*_local(_CPU), *devices])
    known = {function("ggml_backend_buft_name", c_char_p, c_void_p)(kind).decode(): kind for kind in kinds}
    if name not in known:
        raise Error(f"There is no buffer {name!r}; there are {', '.join(known)}.")
    return known[name]


def serve_devices(endpoint: str, threads: int | None) -> None:
    """Lends this machine's GPUs, or else its CPU, to other processes. Returns only by failing."""
    _check(endpoint)
    start = _rpc_function("ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)
    devices = local_gpus() or _local(_CPU)
    with Quiet():
        start(endpoint.encode(), None, threads or default_threads(), len(devices), (c_void_p * len(devices))(*devices))
    raise Error(f"Cannot listen at {endpoint}. Is the port in use?")


def _check(endpoint: str) -> None:
    match = re.fullmatch(r"[\w.-]+:(\d{1,5})", endpoint, re.ASCII)
    if not match or not 0 < int(match[1]) < 2**16:
        raise Error(f"A worker's address is HOST:PORT, not {endpoint!r}.")


def _local(kind: int) -> list[int]:
    ggml()
    count = function("ggml_backend_dev_count", c_size_t)()
    devices = map(function("ggml_backend_dev_get", c_void_p, c_size_t), range(count))
    return [device for device in devices if function("ggml_backend_dev_type", c_int, c_void_p)(device) == kind]


def _rpc_function(name: str, result: Any, *arguments: Any) -> Any:
    ggml()
    if not llama_cpp.llama_supports_rpc():
        raise Error(
            "This llama-cpp-python was built without RPC. Reinstall it with: CMAKE_ARGS=-DGGML_RPC=ON "
            f"pip install --force-reinstall --no-cache-dir --no-deps llama-cpp-python=={llama_cpp.__version__}"
        )
    backend = function("ggml_backend_reg_by_name", c_void_p, c_char_p)(b"RPC")
    found = function("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)(backend, name.encode())
    return ctypes.CFUNCTYPE(result, *arguments)(found)
