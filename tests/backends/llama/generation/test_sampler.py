"""llama.cpp's samplers and grammars, and the settings that a model's file carries."""

import os
import re
import subprocess

import pytest

import ggsteer
import tiny
from common import PEERS
from ggsteer import Error

LETTERS = "root ::= [a-z]+"


def ids(model, **options):
    model.forget()
    return [token.id for token in model.complete("ab", **{"max_tokens": 24, "seed": 1, **options}).tokens]


@pytest.mark.parametrize(
    "flags",
    [
        "--temp 1.5",
        "--dry-multiplier 5 --dry-allowed-length 1 --temp 0",
        "--xtc-probability 0.9 --xtc-threshold 0.02",
        "--typical 0.5 --top-nsigma 1 --dynatemp-range 0.5 --dynatemp-exp 2",
        "--mirostat 2 --mirostat-ent 2 --mirostat-lr 0.3",
        "--repeat-penalty 2 --repeat-last-n 4 --samplers temperature;penalties;top_k",
    ],
)
def test_the_same_flags_write_what_stock_llama_cpp_writes(cli, gguf_of, flags):
    if not (PEERS / "llama-completion").exists():
        assert not os.environ.get("CI"), "CI must run `make peers`"
        pytest.skip("`make peers` builds stock llama.cpp")
    usual = ["-m", gguf_of("llama"), "-p", "ab", "-n", "24", "-s", "7", "-t", "1", "--grammar", "root ::= [a-z]{30}"]
    command = [PEERS / "llama-completion", *usual, *flags.split(), "-no-cnv", "--no-display-prompt"]
    stock = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    ours, unflagged = (cli("run", "--raw", *usual, *more)[0] for more in (flags.split(), []))
    assert ours.startswith(stock) and not unflagged.startswith(stock)  # it may exit before its last tokens are printed


def test_a_grammar_holds_in_a_chat(model):
    assert re.fullmatch("yes|no", model.chat("Hi", grammar='root ::= "yes" | "no"').text)


def test_a_files_defaults_and_suppressed_tokens(gguf_of, tmp_path, monkeypatch):
    with ggsteer.load(gguf_of("llama"), threads=1) as plain:
        greedy, warm = ids(plain, temperature=0), ids(plain, temperature=2.0, top_k=3)
    settings = {"general.sampling.temp": 2.0, "general.sampling.top_k": 3}
    with ggsteer.load(tiny.write_gguf(tmp_path / "a.gguf", "llama", settings), threads=1) as model:
        assert ids(model) == warm != greedy == ids(model, temperature=0)
    settings = {"tokenizer.ggml.suppress_tokens": greedy[:1]}
    with ggsteer.load(tiny.write_gguf(tmp_path / "b.gguf", "llama", settings), threads=1) as model:
        assert greedy[0] not in ids(model, temperature=0) + ids(model, top_k=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grammar": "root ::= ("}, "cannot sample"),
        ({"samplers": ["top_k", "best"]}, "not among"),
        ({"mirostat": 3}, "from 0 to 2"),
        ({"reasoning": True}, "'auto' or"),
        ({"grammar": LETTERS, "json_schema": {}}, "does not go with"),
        ({"tools": [{"type": "function"}]}, "refused"),
    ],
)
def test_bad_options(model, options, cause):
    with pytest.raises(Error, match=cause):
        model.chat("Hi", **options)
