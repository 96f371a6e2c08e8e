"""Finding a model's file."""

import huggingface_hub
import numpy as np
import pytest

import ggsteer
import tiny
from ggsteer import Error
from ggsteer.store.gguf_names import choose_gguf
from tiny import all_logits


def test_choosing_a_file_in_a_repository():
    names = [
        "m-Q4_K_M.gguf",
        "m-IQ4_NL.gguf",
        "m.bf16.gguf",
        "m.f16.gguf",
        "mmproj-Q8_0.gguf",
        "Q8_0/m-Q8_0-00002-of-00002.gguf",
    ]
    assert choose_gguf(names, None, "r") == ["m-Q4_K_M.gguf"]
    assert choose_gguf(names, "F16", "r") == ["m.f16.gguf"]
    assert choose_gguf(names, "Q8_0", "r") == [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    with pytest.raises(Error, match=r"no Q4_K file.*m-IQ4_NL"):
        choose_gguf(names, "Q4_K", "r")


def test_split_model_from_a_gguf_repository(tmp_path, monkeypatch, gguf_of):
    tiny.write_gguf(tmp_path / "m-Q8_0.gguf", "llama", split_max_tensors=20)
    fetched = []
    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda name, revision: [path.name for path in tmp_path.iterdir()]
    )
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, name, revision: fetched.append(name) or tmp_path / name
    )
    with ggsteer.load("someone/tiny-GGUF:q8_0") as split, ggsteer.load(gguf_of("llama")) as whole:
        assert len(fetched) == 3
        assert np.array_equal(all_logits(split, [1, 2]), all_logits(whole, [1, 2]))
        assert split.info.identity == whole.info.identity
