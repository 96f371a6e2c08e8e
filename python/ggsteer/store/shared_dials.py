"""Dials on the Hugging Face hub. A repository holds one behaviour, in a file for each model that it was trained for."""

import re
import tempfile
from pathlib import Path

lazy import huggingface_hub
lazy from huggingface_hub import errors

from ..core.errors import Error
from ..core.model_info import ModelInfo
from ..core.vector import Vector
from . import hub
from .names import slug

_LARGEST = 2**25  # bytes; any larger GGUF is a model
_MOST_TRIED = 16  # files whose names do not tell their model
_NOT_REPOSITORIES = (".toml", ".safetensors", ".npz", ".npy", ".pt", ".pth", ".pkl", ".svec", ".json")


def is_named(source: str) -> bool:
    """As USER/REPO or USER/REPO/FILE.gguf, unless that could be a slip in a local path."""
    user, *rest = source.split("/", 2)
    names_a_file = len(rest) == 2 and source.lower().endswith(".gguf")
    is_whole = len(rest) == 1 and not source.lower().endswith(_NOT_REPOSITORIES)
    return (names_a_file or is_whole) and hub.is_repository(f"{user}/{rest[0]}") and not Path(user).exists()


def fetch(source: str, model: ModelInfo) -> Vector:
    """The one that was made for this model."""
    user, name, *named = source.split("/", 2)
    repository = f"{user}/{name}"
    files = [file for file, size in hub.sizes(repository).items() if file.endswith(".gguf") and size <= _LARGEST]
    files = [file for file in files if file in named or not named]
    if not files:
        raise Error(f"{repository} holds no dial{f' named {named[0]}' if named else ''}. A model goes after -hf.")
    own = [file for file in files if model.identity and model.identity in file]
    if not own and len(files) > _MOST_TRIED and not all(map(_is_pushed, files)):
        raise Error(f"{repository} holds {len(files):,} files. Name one, as in {repository}/{files[0]}.")
    vectors = {file: Vector.load(hub.latest(repository, file)) for file in (own or files)[:_MOST_TRIED]}
    made_for_it = [file for file, vector in vectors.items() if vector.metadata.model_id == model.identity]
    fitting = made_for_it or [file for file, each in vectors.items() if _may_fit(each, model)]
    if len(fitting) > 1:
        raise Error(f"{repository} has several dials for this model. Name one, as in {repository}/{fitting[0]}.")
    if not fitting:
        made_for = ", ".join(sorted({each.metadata.model or "another model" for each in vectors.values()}))
        remedy = model.retraining(next(iter(vectors.values())).metadata)
        raise Error(f"{source} was made for {made_for:.300}, not {model.name}.{remedy}")
    return vectors[fitting[0]]


def _may_fit(vector: Vector, model: ModelInfo) -> bool:
    """Other tools' files do not say which model they are for."""
    return not vector.metadata.model_id and vector.width == model.width and vector.layers[-1] < model.blocks


def _is_pushed(file: str) -> bool:
    return bool(re.search(r"-[0-9a-f]{16}\.gguf$", file))


def file_name(model: ModelInfo) -> str:
    return f"{slug(model.name)[:80]}-{model.identity}.gguf"


def push(repository: str, vector: Vector, model: ModelInfo, section: str, is_public: bool) -> str:
    """Gives the repository's address. All of its card stays, but for an earlier section about this model."""
    api = huggingface_hub.HfApi()
    with hub.explained(repository, "push to"), tempfile.TemporaryDirectory() as folder:
        address = api.create_repo(repository, private=not is_public, exist_ok=True)
        try:
            card = huggingface_hub.ModelCard(Path(api.hf_hub_download(repository, "README.md")).read_text("utf-8"))
        except errors.RemoteEntryNotFoundError:
            card = huggingface_hub.ModelCard(_introduction(repository))
        card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or ()), "ggsteer", "control-vector"]))
        start, end = (f"<!-- {word} of {model.identity} -->" for word in ("start", "end"))
        earlier = re.search(rf"(?ms)^{start}$.*?^{end}$", card.text)
        before, after = (
            (card.text[: earlier.start()], card.text[earlier.end() :]) if earlier else (f"{card.text}\n", "\n")
        )
        card.text = f"{before}{start}\n{section}\n{end}{after}"
        vector.save(file := Path(folder, file_name(model)))
        contents = {"README.md": str(card).encode(), file.name: file.read_bytes()}
        changes = [huggingface_hub.CommitOperationAdd(name, content) for name, content in contents.items()]
        api.create_commit(repository, changes, commit_message=f"A dial for {slug(model.name)}")
    return str(address)


def _introduction(repository: str) -> str:
    return (
        f"---\nlibrary_name: ggsteer\n---\n\n# {repository.partition('/')[2]}\n\n"
        "A control vector for llama.cpp. ggsteer picks the file for your model:\n\n"
        f"    ggsteer chat --steer {repository}\n"
    )
