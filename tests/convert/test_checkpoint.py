"""Converting a checkpoint to GGUF, against transformers and llama.cpp's own converter."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import transformers

import ggsteer
import tiny
from common import LLAMA_CPP, ROOT, SMALL
from ggsteer import Error
from ggsteer.backends.llama.generation.sampler import model_defaults
from ggsteer.backends.llama.tensors import Tensors
from ggsteer.store import hub
from reference import hooked
from tiny import all_logits, distance, random_tokens

OFFICIAL = LLAMA_CPP / "convert_hf_to_gguf.py"
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "llama": tiny.llama_config,
    "tied, with biases": lambda: tiny.llama_config(tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
    "llama 3": lambda: tiny.llama_config(rope_parameters=LLAMA_3, head_dim=32),
    "smollm3": lambda: tiny.llama_config("SmolLM3Config", pad_token_id=None),
    "olmo2": lambda: tiny.llama_config("Olmo2Config"),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=260, n_embd=64, n_layer=3, n_head=4, bos_token_id=257, eos_token_id=259
    ),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_conversion_matches_transformers(tmp_path, kind):
    folder = tiny.write_checkpoint(tmp_path, CONFIGS[kind]())
    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = random_tokens(0, 100)
    with ggsteer.load(f"{folder}:F16") as model:
        assert distance(all_logits(model, tokens), hooked(module, tokens)[0]) < 5e-3


@pytest.mark.parametrize("name", [SMALL, "openai-community/gpt2"])
def test_real_checkpoints_match_transformers(name):
    text = "The lighthouse keeper counted 1,024 waves.\n\n  Élodie didn't."
    folder = hub.checkpoint_folder(name)
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    logits, hidden = hooked(module, tokens)
    with ggsteer.load(f"{name}:f16") as model, ggsteer.load(f"{name}:Q8_0") as quantized:
        assert model.tokenizer.encode(text) == tokens
        assert distance(all_logits(model, tokens), logits) < 1e-2
        for ours, theirs in zip(model.hidden([text])[0], hidden[:, -1], strict=True):
            assert distance(ours, theirs) < 1e-2
        identity = ggsteer.load_checkpoint(name).info.identity
        assert identity and model.info.identity == quantized.info.identity == identity


@pytest.mark.parametrize("repository", ["HuggingFaceTB/SmolLM3-3B", "allenai/OLMo-2-0425-1B-Instruct"])
def test_conversion_equals_llama_cpps_own(tmp_path, repository):
    """The model's own configuration and tokenizer, with small random weights."""
    if not OFFICIAL.exists():
        assert not os.environ.get("CI"), "CI must run `make peers`"
        pytest.skip("`make peers` fetches llama.cpp's converter")
    folder = tmp_path / "checkpoint"
    config = transformers.AutoConfig.from_pretrained(hub.download(repository, "config.json").parent)
    config.update({"hidden_size": 64, "intermediate_size": 96})
    tiny.write_checkpoint(folder, config)
    for stale in [*folder.glob("tokenizer*"), *folder.glob("*.jinja")]:
        stale.unlink()
    for name in hub.list_files(repository):
        if name in (
            "tokenizer.json",
            "tokenizer_config.json",
            "special_tokens_map.json",
            "chat_template.jinja",
            "generation_config.json",
        ):
            shutil.copy(hub.download(repository, name), folder)
    command = [sys.executable, OFFICIAL, folder, "--outtype", "f16", "--outfile", tmp_path / "official.gguf"]
    subprocess.run(command, check=True, capture_output=True)

    with ggsteer.load(f"{folder}:F16") as ours, ggsteer.load(tmp_path / "official.gguf") as theirs:
        files = [Tensors([each.weights.path]) for each in (ours, theirs)]
        assert files[0]._places.keys() == files[1]._places.keys()
        assert all(np.array_equal(files[0].read(name), files[1].read(name)) for name in files[0]._places)
        assert model_defaults(ours.weights) == model_defaults(theirs.weights)
        everything = range(config.vocab_size)
        for aspect in ("piece", "is_control", "ends_reply"):
            assert [*map(getattr(ours.tokenizer, aspect), everything)] == [
                *map(getattr(theirs.tokenizer, aspect), everything)
            ]
        text = (ROOT / "docs" / "steering.md").read_text("utf-8")
        assert ours.tokenizer.encode(text) == theirs.tokenizer.encode(text)
        tokens = ours.tokenizer.encode_chat("Why do we yawn?", "Be brief.")
        assert tokens == theirs.tokenizer.encode_chat("Why do we yawn?", "Be brief.")
        assert np.array_equal(all_logits(ours, tokens), all_logits(theirs, tokens))


@pytest.mark.parametrize("change", [{"no_rope_layers": [1] * 6}, {"use_sliding_window": True, "sliding_window": 8}])
def test_a_smollm3_that_llama_cpp_would_run_wrongly_is_refused(tmp_path, change):
    with pytest.raises(Error, match=next(iter(change))):
        ggsteer.load(tiny.write_checkpoint(tmp_path, tiny.llama_config("SmolLM3Config", pad_token_id=None, **change)))


def test_sentencepiece_vocabulary(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, tiny.llama_config(vocab_size=268, bos_token_id=1, eos_token_id=2))
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        "h",
        "e",
        "T",
        "he",
        "▁T",
        "▁The",
    ]
    merges = [("h", "e"), ("▁", "T"), ("▁T", "he")]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    normalizers = tokenizers.normalizers
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.add_special_tokens(pieces[:3])
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    with ggsteer.load(f"{folder}:F16") as model:
        assert model.tokenizer.encode("The he é") == core.encode("The he é").ids


def test_a_tokenizer_that_converts_wrongly_is_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "lower")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps({**tokenizer, "normalizer": {"type": "Lowercase"}}))
    for _ in range(2):  # nothing was left in the cache
        with pytest.raises(Error, match="unlike the source tokenizer"):
            ggsteer.load(folder)


def test_other_architectures_are_sent_elsewhere(tmp_path):
    with pytest.raises(Error, match=r"'qwen3'.*convert_hf_to_gguf"):
        ggsteer.load(tiny.write_checkpoint(tmp_path, tiny.llama_config("Qwen3Config")))


def test_two_processes_convert_once_and_without_pytorch(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("GGSTEER_CACHE", str(tmp_path))
    script = (
        "import sys; from ggsteer.cli import main; "
        f"sys.exit(main(['run', '-m', {str(checkpoint)!r}, '-p', 'a', '-n', '1', '-t', '1']) or 'torch' in sys.modules)"
    )
    both = [
        subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, stdout=subprocess.PIPE) for _ in "ab"
    ]
    notes = b"".join(process.communicate()[1] for process in both)
    assert [process.returncode for process in both] == [0, 0], notes
    assert notes.count(b"Converting") == notes.count(b"Quantizing") == 1
