"""Models that other programs keep, the user's default model, and the cache's command."""

import json
import shutil

import huggingface_hub
import pytest

import ggsteer
from ggsteer import Error
from ggsteer.store import cache, user_dials
from ggsteer.store.gguf_names import choose_gguf
from tiny import random_vector


@pytest.fixture
def home(tmp_path, monkeypatch, gguf_of):
    for name in ("OLLAMA_MODELS", "LLAMA_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GGSTEER_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        for kind, digest in [("projector", "bb"), ("model", "aa"), ("template", "cc")]
    ]
    manifests = tmp_path / ".ollama/models/manifests"
    texts = {
        manifests / "registry.ollama.ai/library/qwen3/8b": json.dumps({"layers": layers}),
        manifests / "registry.ollama.ai/library/tiny/latest": json.dumps({"layers": layers}),
        manifests / "hf.co/user/repo/Q4_0": json.dumps({"layers": layers}),
        manifests / "registry.ollama.ai/library/cloud/latest": json.dumps({"layers": None}),
        manifests / "registry.ollama.ai/library/qwen3/.DS_Store": "\0",
        tmp_path / ".lmstudio-home-pointer": f"{tmp_path / 'elsewhere'}\n",
        tmp_path / "hub/models--user--repo/refs/v2": "abc",
    }
    models = {
        ".ollama/models/blobs/sha256-aa": "qwen3",
        "elsewhere/models/maker/Gemma-GGUF/Gemma-Q4_K_M.gguf": "gemma3",
        "elsewhere/models/maker/Gemma-GGUF/mmproj-Gemma-F16.gguf": "llama",
        ".cache/llama.cpp/user_repo_mamba.gguf": "mamba",
        "hub/models--user--repo/snapshots/abc/more/lfm-Q8_0.gguf": "lfm2",
    }
    for path in [*texts, *(tmp_path / name for name in models)]:
        path.parent.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        path.write_text(text)
    for name, kind in models.items():
        shutil.copy(gguf_of(kind), tmp_path / name)
    return tmp_path


def architecture(*source, **options):
    with ggsteer.load(*source, threads=1, **options) as model:
        return model.info.architecture


def test_other_programs_models_are_listed_and_load_by_name(home, cli):
    listed = {
        each["name"]: each["program"] for each in json.loads(cli("models", "--json")[0]) if str(home) in each["path"]
    }
    assert listed == {
        **dict.fromkeys(["qwen3:8b", "tiny:latest", "hf.co/user/repo:Q4_0"], "Ollama"),
        **{"Gemma-Q4_K_M": "LM Studio", "user_repo_mamba": "llama.cpp", "lfm-Q8_0": "Hugging Face"},
    }
    assert list(map(architecture, ["qwen3:8b", "tiny", "gemma-q4_k_m"])) == ["qwen3", "qwen3", "gemma3"]
    cli("run", "-m", "hf.co/user/repo:Q4_0", "-p", "a", "-n", "1", "-t", "1")
    assert "ggsteer models" in cli("run", "-m", "qwen3:70b", "-p", "a", fails=True)


def test_a_default_model(home, cli, monkeypatch):
    cli("models", "--default", "qwen3:8b")
    assert "ggsteer models" in cli("models", "--default", "qwen3:70b", fails=True) and architecture() == "qwen3"
    monkeypatch.chdir(home / ".cache")
    cli("models", "--default", "llama.cpp/user_repo_mamba.gguf")
    monkeypatch.chdir(home)
    assert architecture() == "mamba" and "SmolLM2" in cli("models", "--no-default")[1]


def test_a_file_and_a_revision(home, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name, revision: [f"{revision}.gguf"])
    for revision in ("v2", "abc"):
        assert architecture("user/repo", file="more/lfm-Q8_0.gguf", revision=revision) == "lfm2"
    with pytest.raises(Error, match=r"no file more/lfm-Q8_0\.gguf\. Its models are: v3\.gguf"):
        architecture("user/repo", file="more/lfm-Q8_0.gguf", revision="v3")


@pytest.mark.parametrize("helper", ["mtp-m", "eagle3-m", "MTP/m-mtp-a", "dflash-m", "mmproj-m"])
def test_a_draft_head_is_never_the_model(helper):
    names = [f"{helper}-Q4_K_M.gguf", "Model-with-MTP-Q8_0.gguf"]
    assert choose_gguf(names, None, "there") == names[1:]


def test_clearing_the_cache_spares_all_else(home, cli, checkpoint, monkeypatch):
    monkeypatch.setenv("GGSTEER_CACHE", str(home))
    user_dials.save(random_vector(0), "mine")
    before = {path for path in home.rglob("*") if path.is_file()}
    assert architecture(f"{checkpoint}:F16") == "llama"
    ((name, size),) = json.loads(cli("cache", "--json")[0]).items()
    assert cache.path(name).stat().st_size == size
    cli("cache", "--clear")
    assert {path for path in home.rglob("*") if path.is_file()} == before
