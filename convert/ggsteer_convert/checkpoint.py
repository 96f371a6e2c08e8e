"""Checkpoints in safetensors, as F16 GGUF models. No PyTorch, and one tensor in memory at a time."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that most checkpoints are in)
import numpy as np
from safetensors import SafetensorError, safe_open

from . import Array, FileError
from .gguf_file import write_streaming
from .vocabulary import ELSEWHERE, add_vocabulary

Config = dict[str, Any]
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
    "olmo2": gguf.MODEL_ARCH.OLMO2,
    "gpt2": gguf.MODEL_ARCH.GPT2,
}
_ROTATES_NEIGHBOURS = ("llama", "smollm3")
_LARGEST_F16 = 65504
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".inv_freq")
_STORED_TRANSPOSED = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")


def read_config(path: Path) -> Config:
    """A config.json that we can convert."""
    try:
        config: Config = json.loads(path.read_bytes())
    except ValueError as fault:
        raise FileError(f"{path} is not valid JSON: {fault}.") from fault
    kind = config.get("model_type")
    if kind not in _ARCHITECTURES:
        raise FileError(f"ggsteer converts Llama, SmolLM3, OLMo-2 and GPT-2, but not a {kind!r}. {ELSEWHERE}")
    if "quantization_config" in config:
        raise FileError(f"This checkpoint is already quantized in another format. {ELSEWHERE}")
    supported: Config = {
        "hidden_act": "silu",
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "use_sliding_window": False,
    }
    if kind == "smollm3":  # llama.cpp leaves rope out of every fourth block, whatever the file says
        supported["no_rope_layer_interval"] = 4
        supported["no_rope_layers"] = [int(block % 4 != 3) for block in range(config.get("num_hidden_layers", 0))]
    if kind == "olmo2":  # its graph there has no biases
        supported["attention_bias"] = False
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise FileError(f"This checkpoint sets {key} to {config[key]!r}, which is not converted. {ELSEWHERE}")
    return config


def convert(folder: Path, output: Path, name: str, check: Callable[[Path], None] | None = None) -> None:
    config = read_config(folder / "config.json")
    shards = sorted(folder.glob("model*.safetensors"))
    if not shards:
        raise FileError(f"{folder} has no model.safetensors. {ELSEWHERE}")
    try:
        with ExitStack() as stack:
            files = [stack.enter_context(safe_open(shard, "np")) for shard in shards]
            writer = gguf.GGUFWriter(None, config["model_type"])
            sampling = {
                key: value
                for key, value in vars(gguf.Metadata.load(model_path=folder)).items()
                if key.startswith("sampling_")
            }
            gguf.Metadata(name=name, **sampling).set_gguf_meta_model(writer)
            writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
            add_vocabulary(writer, folder, config["vocab_size"])
            write_streaming(output, writer, _declare_tensors(writer, config, files), check)
    except (SafetensorError, KeyError, json.JSONDecodeError) as fault:
        raise FileError(f"The checkpoint in {folder} is incomplete or damaged: {fault!r}.") from fault


def _interleave_rotary_rows(weight: Array, heads: int) -> Array:
    """For a model in which llama.cpp rotates neighbouring rows of a head, as transformers does its two halves."""
    return weight.reshape(heads, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def _declare_tensors(writer: gguf.GGUFWriter, config: Config, files: list[Any]) -> Iterator[Array]:
    extra = (_describe_gpt2 if config["model_type"] == "gpt2" else _describe_llama)(writer, config)
    writer.add_block_count(_block_count(config))
    names = _tensor_names(config)
    sources = []
    for file in files:
        for key in file.keys():  # noqa: SIM118  (not a dict)
            if key.endswith(_BUFFERS):
                continue
            name = names.get_name(key, try_suffixes=(".weight", ".bias"))
            if name is None:
                raise FileError(f"This checkpoint has a tensor {key!r} that its architecture does not. {ELSEWHERE}")
            shape = file.get_slice(key).get_shape()[:: -1 if key.endswith(_STORED_TRANSPOSED) else 1]
            dtype = np.dtype(np.float32 if len(shape) == 1 or name == "position_embd.weight" else np.float16)
            writer.add_tensor_info(name, shape, dtype, math.prod(shape) * dtype.itemsize)
            sources.append((file, key, dtype))
    for name, values in extra.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)

    def tensors() -> Iterator[Array]:
        for file, key, dtype in sources:
            values = file.get_tensor(key).astype(np.float32)
            if key.endswith(_STORED_TRANSPOSED):
                values = values.T
            elif config["model_type"] in _ROTATES_NEIGHBOURS and (".q_proj." in key or ".k_proj." in key):
                values = _interleave_rotary_rows(values, len(values) // _head_width(config))
            if not np.abs(values).max() <= (_LARGEST_F16 if dtype == np.float16 else np.inf):
                raise FileError(f"The tensor {key!r} holds a NaN or a value too large for F16. {ELSEWHERE}")
            yield np.ascontiguousarray(values, dtype)
        yield from extra.values()

    return tensors()


def _block_count(config: Config) -> int:
    return config.get("n_layer") or config["num_hidden_layers"]


def _tensor_names(config: Config) -> gguf.TensorNameMap:
    return gguf.get_tensor_name_map(_ARCHITECTURES[config["model_type"]], _block_count(config))


def _head_width(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _describe_llama(writer: gguf.GGUFWriter, config: Config) -> dict[str, Array]:
    head = _head_width(config)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = rope.get("rope_theta") or config.get("rope_theta", 10000.0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(base)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])

    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if scaling == "default":
        return {}
    if scaling != "llama3" or config["model_type"] != "llama":
        raise FileError(f"This checkpoint scales its positions by {scaling!r}, which is not converted. {ELSEWHERE}")
    # Llama 3 slows its low frequencies by `factor`, keeps the high ones, and blends those between.
    turns = rope["original_max_position_embeddings"] * base ** -(np.arange(0, head, 2) / head) / (2 * np.pi)
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return {"rope_freqs.weight": (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)}


def _describe_gpt2(writer: gguf.GGUFWriter, config: Config) -> dict[str, Array]:
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    return {}
