"""Small models with random weights, made from a seed."""

import re

import gguf
import numpy as np

from ggsteer import Vector

BLOCKS, WIDTH, HEAD, INNER = 6, 64, 16, 96
_PER_LAYER = 256  # the width of Gemma's embeddings for each layer
SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 260
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STEERABLE = ["llama", "qwen3", "gemma3", "experts", "mamba", "lfm2"]


def random_vector(seed, layers=range(1, BLOCKS), scale=0.3, width=WIDTH):
    random = np.random.default_rng(seed)
    return Vector({layer: scale * random.standard_normal(width) for layer in layers})


def random_tokens(seed, length):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def distance(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def all_logits(model, tokens, steer=None):
    """After each token."""
    return next(model.logits([tokens[:1]], [[*tokens[1:], 0]], steer))


def token_texts():
    from tokenizers.pre_tokenizers import ByteLevel

    return [*sorted(ByteLevel.alphabet()), "th", *SPECIAL]


def write_checkpoint(folder, config=None, seed=0, scale=0.1):
    """A transformers checkpoint whose weights F16 holds exactly."""
    import tokenizers
    import torch
    import transformers

    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: i for i, token in enumerate(token_texts())}, [("t", "h")])
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<|im_end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    torch.manual_seed(seed)
    module = transformers.AutoModelForCausalLM.from_config(config or llama_config())
    for name, parameter in module.named_parameters():
        values = torch.randn_like(parameter) * (0.5 if "embed" in name else scale) + ("norm" in name or "ln_" in name)
        parameter.data = values.half().float()
    module.save_pretrained(folder)
    return folder


def llama_config(kind="LlamaConfig", **changes):
    import transformers

    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": BLOCKS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "bos_token_id": 257,
        "eos_token_id": 259,
    }
    return getattr(transformers, kind)(**{**sizes, **changes})


def write_gguf(path, kind, fields=None, special_types=(3, 3, 3), **writer_options):
    architecture = "llama" if kind in ("experts", "yarn") else kind
    blocks = 22 if kind == "gemma3n" else BLOCKS  # it shares keys and values from block 20 on
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(blocks)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(4)
    writer.add_head_count_kv([0, 2] * (BLOCKS // 2) if kind in ("lfm2", "plamo2") else 2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(token_texts())
    writer.add_token_types([1] * 257 + list(special_types))
    writer.add_token_merges(["t h"])
    writer.add_bos_token_id(257)
    writer.add_eos_token_id(259)
    writer.add_add_bos_token(True)
    writer.add_chat_template(TEMPLATE)
    settings = {
        "gemma3": {"attention.sliding_window": 8, "final_logit_softcapping": 3.0},
        "experts": {"expert_count": 4, "expert_used_count": 4},  # all of them, so rounding cannot change the routing
        "lfm2": {"shortconv.l_cache": 3},
        "gemma3n": {"attention.sliding_window": 8},
        "gemma4": {  # laid out as E2B and E4B are
            "attention.sliding_window": 8,
            "attention.sliding_window_pattern": [True, False] * (BLOCKS // 2),
            "attention.shared_kv_layers": 2,
            "attention.key_length_swa": HEAD,
            "attention.value_length_swa": HEAD,
            "embedding_length_per_layer_input": _PER_LAYER,
        },
        "yarn": {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 256},
        "granite": {"residual_scale": 0.25, "logit_scale": 2.0},
    }
    state_space = {"ssm.conv_kernel": 4, "ssm.inner_size": 2 * WIDTH, "ssm.state_size": 16, "ssm.time_step_rank": 4}
    settings |= {"mamba": state_space, "plamo2": {**state_space, "ssm.group_count": 0}}
    own = {f"{architecture}.{key}": value for key, value in settings.get(kind, {}).items()}
    for key, value in (own | (fields or {})).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}
        add[type(value)](key, value)

    shapes = {"token_embd.weight": (VOCABULARY, WIDTH), "output.weight": (VOCABULARY, WIDTH)}
    shapes["token_embd_norm.weight" if kind == "lfm2" else "output_norm.weight"] = (WIDTH,)
    if kind in ("gemma3n", "gemma4"):
        shapes["per_layer_token_embd.weight"] = (VOCABULARY, _PER_LAYER * blocks)
        shapes["per_layer_model_proj.weight"] = (_PER_LAYER * blocks, WIDTH)
        shapes["per_layer_proj_norm.weight"] = (_PER_LAYER,)
        streams = dict.fromkeys(["altup_proj.weight", "altup_unembd_proj.weight"], (3, WIDTH, WIDTH))
        shapes |= streams if kind == "gemma3n" else {"rope_freqs.weight": (HEAD // 2,)}
    for block in range(blocks):
        for name, shape in _block_shapes(kind, block).items():
            bare = name.endswith((".bias", "ssm_a", "ssm_d")) or (
                kind == "plamo2" and re.match("post_|ssm_.*_norm", name)
            )
            shapes[f"blk.{block}.{name}" + ("" if bare else ".weight")] = shape
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.standard_normal(shape) * (0.5 if name == "token_embd.weight" else 0.1)
        if kind == "gemma3n" and name.startswith("blk.") and "post_" in name:
            values += 0.2  # or so many blocks would make it chaotic
        elif name.endswith(("q_norm.weight", "k_norm.weight")) and kind in ("gemma3n", "gemma4"):
            values += HEAD**-0.25  # their attention has no scale of its own
        elif "norm" in name or name.startswith("rope_freqs"):
            values += 1
        writer.add_tensor(name, (-np.exp(values) if name.endswith("ssm_a") else values).astype(np.float32))
    return _written(writer, path)


def unpacked(quantized, path):
    """The same model in F32."""
    reader = gguf.GGUFReader(quantized)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    return _written(writer, path)


def _written(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _block_shapes(kind, block):
    norm, inner = (WIDTH,), 2 * WIDTH
    if kind == "mamba":
        return {
            "attn_norm": norm,
            "ssm_in": (2 * inner, WIDTH),
            "ssm_conv1d": (inner, 4),
            "ssm_conv1d.bias": (inner,),
            "ssm_x": (4 + 32, inner),
            "ssm_dt": (inner, 4),
            "ssm_dt.bias": (inner,),
            "ssm_a": (inner, 16),
            "ssm_d": (inner,),
            "ssm_out": (WIDTH, inner),
        }
    shapes = {"attn_norm": norm, "ffn_norm": norm}
    if kind == "experts":
        shapes["ffn_gate_inp"] = (4, WIDTH)
        shapes |= {
            "ffn_gate_exps": (4, INNER, WIDTH),
            "ffn_up_exps": (4, INNER, WIDTH),
            "ffn_down_exps": (4, WIDTH, INNER),
        }
    else:
        shapes |= {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
    if kind == "lfm2" and block % 2 == 0:
        convolution = {"conv": (WIDTH, 3), "in_proj": (3 * WIDTH, WIDTH), "out_proj": (WIDTH, WIDTH)}
        return shapes | {f"shortconv.{name}": shape for name, shape in convolution.items()}
    shapes["attn_output"] = (WIDTH, WIDTH)
    if kind in ("gemma3n", "gemma4"):
        shapes |= {"inp_gate": (_PER_LAYER, WIDTH), "proj": (WIDTH, _PER_LAYER), "post_norm": norm}
    if kind == "gemma3n":
        shapes |= {"altup_correct_coef": (4, 4), "altup_correct_scale": norm, "altup_predict_coef": (16, 4)}
        shapes |= {"altup_router": (4, WIDTH), "altup_router_norm": norm}
        shapes |= {"laurel_l": (64, WIDTH), "laurel_r": (WIDTH, 64), "laurel_post_norm": norm}
    if kind.startswith("gemma") or kind == "plamo2":
        shapes |= {"post_attention_norm": norm, "post_ffw_norm": norm}
    if kind == "plamo2":
        del shapes["ffn_gate"]
        shapes["ffn_up"] = (2 * INNER, WIDTH)
        if block % 2:
            return shapes | {"attn_qkv": (2 * WIDTH, WIDTH), "attn_q_norm": (4, HEAD), "attn_k_norm": (2, HEAD)}
        del shapes["attn_output"]
        state = {"in": (2 * inner, WIDTH), "conv1d": (inner, 4), "x": (96, inner), "dt": (4, 64), "out": (WIDTH, inner)}
        state |= {"dt.bias": (4,), "a": (4,), "d": (4,), "dt_norm": (64,), "b_norm": (16,), "c_norm": (16,)}
        return shapes | {f"ssm_{name}": shape for name, shape in state.items()}
    if kind.startswith("gemma") or kind in ("qwen3", "lfm2"):
        shapes |= {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
    return shapes | {"attn_q": (WIDTH, WIDTH), "attn_k": (2 * HEAD, WIDTH), "attn_v": (2 * HEAD, WIDTH)}
