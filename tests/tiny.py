"""Small models with random weights, made from a seed."""

import re

import gguf
import numpy as np

from ggsteer import Vector

BLOCKS, WIDTH, HEAD, INNER = 6, 64, 16, 96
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


def _tokens():
    from tokenizers.pre_tokenizers import ByteLevel

    return [*sorted(ByteLevel.alphabet()), "th", *SPECIAL]


def write_checkpoint(folder, config=None, seed=0):
    """A transformers checkpoint whose weights F16 holds exactly."""
    import tokenizers
    import torch
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(_tokens())}, [("t", "h")]))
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
        values = torch.randn_like(parameter) * (0.5 if "embed" in name else 0.1) + ("norm" in name or "ln_" in name)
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


def write_gguf(path, kind, **writer_options):
    architecture = "llama" if kind == "experts" else kind
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(BLOCKS)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(4)
    writer.add_head_count_kv([0, 2] * (BLOCKS // 2) if kind in ("lfm2", "plamo2") else 2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(_tokens())
    writer.add_token_types([1] * 257 + [3] * 3)
    writer.add_token_merges(["t h"])
    writer.add_bos_token_id(257)
    writer.add_eos_token_id(259)
    writer.add_add_bos_token(True)
    writer.add_chat_template(TEMPLATE)
    settings = {
        "gemma3": {"attention.sliding_window": 8, "final_logit_softcapping": 3.0},
        "experts": {"expert_count": 4, "expert_used_count": 4},  # all of them, so rounding cannot change the routing
        "lfm2": {"shortconv.l_cache": 3},
        "granite": {"residual_scale": 0.25, "logit_scale": 2.0},
    }
    state_space = {"ssm.conv_kernel": 4, "ssm.inner_size": 2 * WIDTH, "ssm.state_size": 16, "ssm.time_step_rank": 4}
    settings |= {"mamba": state_space, "plamo2": {**state_space, "ssm.group_count": 0}}
    for key, value in settings.get(kind, {}).items():
        (writer.add_uint32 if isinstance(value, int) else writer.add_float32)(f"{architecture}.{key}", value)

    shapes = {"token_embd.weight": (VOCABULARY, WIDTH), "output.weight": (VOCABULARY, WIDTH)}
    shapes["token_embd_norm.weight" if kind == "lfm2" else "output_norm.weight"] = (WIDTH,)
    for block in range(BLOCKS):
        for name, shape in _block_shapes(kind, block).items():
            bare = name.endswith((".bias", "ssm_a", "ssm_d")) or (
                kind == "plamo2" and re.match("post_|ssm_.*_norm", name)
            )
            shapes[f"blk.{block}.{name}" + ("" if bare else ".weight")] = shape
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.standard_normal(shape) * (0.5 if name == "token_embd.weight" else 0.1) + ("norm" in name)
        writer.add_tensor(name, (-np.exp(values) if name.endswith("ssm_a") else values).astype(np.float32))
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
    if kind in ("gemma3", "plamo2"):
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
    if kind in ("qwen3", "gemma3", "lfm2"):
        shapes |= {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
    return shapes | {"attn_q": (WIDTH, WIDTH), "attn_k": (2 * HEAD, WIDTH), "attn_v": (2 * HEAD, WIDTH)}
