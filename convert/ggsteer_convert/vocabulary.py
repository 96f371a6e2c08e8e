"""A checkpoint's tokenizer.json, as the vocabulary of a GGUF model."""

import json
import re
from pathlib import Path
from typing import Any

import gguf

from . import FileError

ELSEWHERE = "Use a GGUF repository of this model, or convert it with llama.cpp's convert_hf_to_gguf.py."


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise FileError(f"{folder} has no tokenizer.json. {ELSEWHERE}")
    tokenizer = json.loads(path.read_bytes())
    model = tokenizer["model"]
    if "merges" not in model:
        raise FileError(f"Its tokenizer is {model.get('type')}, and only BPE is converted. {ELSEWHERE}")
    sentencepiece = model.get("byte_fallback", False)

    tokens = [f"[PAD{index}]" for index in range(size)]
    kinds = [gguf.TokenType.UNUSED] * size
    for text, index in model["vocab"].items():
        is_byte = sentencepiece and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        tokens[index], kinds[index] = text, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in tokenizer.get("added_tokens", []):
        if added["id"] < size:
            tokens[added["id"]] = added["content"]
            is_marker = added["special"] or re.fullmatch(r"<\|.*\|>", added["content"])  # some forget to say so
            kinds[added["id"]] = gguf.TokenType.CONTROL if is_marker else gguf.TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    if sentencepiece:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_scores_from_merges(tokens, model["merges"]))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(
            _splitter_name(tokenizer.get("pre_tokenizer") or {}, model.get("ignore_merges", False))
        )
    special = gguf.SpecialVocab(folder, load_merges=not sentencepiece, n_vocab=size)
    special.add_special_token["bos"] = _starts_with_bos(tokenizer.get("post_processor") or {})
    special.add_special_token["eos"] = False
    special.add_to_gguf(writer, quiet=True)


def _scores_from_merges(tokens: list[str], merges: list[Any]) -> list[float]:
    """llama.cpp merges the pair with the highest score first."""
    rank: dict[str, int] = {}
    for place, merge in enumerate(merges):
        rank.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), place)
    return [-float(rank.get(token, len(merges))) for token in tokens]


def _splitter_name(pre_tokenizer: dict[str, Any], prefers_whole_words: bool) -> str:
    """llama.cpp's name for the way the text is split. The ids are checked against the source afterwards."""
    steps = [step.get("type") for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer])]
    names = {
        "ByteLevel": "gpt-2",
        "Digits ByteLevel": "smollm",
        "Split ByteLevel": "llama-bpe" if prefers_whole_words else "dbrx",
    }
    name = names.get(" ".join(map(str, steps)))
    if name is None:
        raise FileError(f"Its tokenizer splits text by {steps}, which is not converted. {ELSEWHERE}")
    return name


def _starts_with_bos(processor: dict[str, Any]) -> bool:
    steps = processor.get("processors", [processor])
    return any("SpecialToken" in step["single"][0] for step in steps if step.get("single"))
