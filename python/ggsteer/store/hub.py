"""Files from the Hugging Face hub, through its shared cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

lazy import huggingface_hub
lazy from huggingface_hub import constants, errors

from ..core.errors import Error

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".jinja", ".txt", ".model")


def is_repository(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not name.lower().endswith(".gguf")


def cached_files(repository: str, revision: str | None = None) -> dict[str, Path]:
    """What is already on disk, by its name in the repository. Uses no network."""
    wanted = f"models--{repository.replace('/', '--')}".lower()
    for folder in Path(constants.HF_HUB_CACHE).glob("models--*"):
        if folder.name.lower() == wanted:
            head = folder / "refs" / (revision or "main")
            snapshot = folder / "snapshots" / (head.read_text().strip() if head.is_file() else revision or "main")
            if snapshot.is_dir():
                return {path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*") if path.is_file()}
    return {}


def list_files(repository: str, revision: str | None = None) -> list[str]:
    """Those on disk, if the hub cannot be reached."""
    try:
        with explained(repository):
            return huggingface_hub.list_repo_files(repository, revision=revision)
    except Error:
        if local := cached_files(repository, revision):
            return list(local)
        raise


def download(repository: str, name: str, revision: str | None = None) -> Path:
    if local := cached_files(repository, revision).get(name):
        return local
    with explained(repository):
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))


def sizes(repository: str) -> dict[str, int]:
    """Of each file, in bytes. Those on disk, if the hub cannot be reached."""
    try:
        with explained(repository):
            entries = huggingface_hub.HfApi().list_repo_tree(repository, recursive=True)
            return {each.path: each.size for each in entries if isinstance(each, huggingface_hub.RepoFile)}
    except Error:
        if local := cached_files(repository):
            return {name: path.stat().st_size for name, path in local.items()}
        raise


def latest(repository: str, name: str) -> Path:
    """Like `download`, but it asks the hub whether the file has changed."""
    with explained(repository):
        return Path(huggingface_hub.HfApi().hf_hub_download(repository, name))


def check_logged_in() -> None:
    if not huggingface_hub.get_token():
        raise Error("The hub needs to know who you are. Run `hf auth login`, with a token that may write.")


def checkpoint_folder(checkpoint: str, revision: str | None = None) -> Path:
    """The local folder of a transformers checkpoint, fetched if it is a repository."""
    if Path(checkpoint).is_dir():
        return Path(checkpoint)
    if not is_repository(checkpoint):
        raise Error(f"{checkpoint} is neither a folder nor a repository (user/name).")
    names = [
        name for name in list_files(checkpoint, revision) if "/" not in name and name.endswith(CHECKPOINT_SUFFIXES)
    ]
    for name in names:
        if name.startswith("model") or not name.endswith(".safetensors"):  # some repositories hold the weights twice
            download(checkpoint, name, revision)
    return download(checkpoint, "config.json", revision).parent


@contextmanager
def explained(repository: str, action: str = "fetch") -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as fault:
        raise Error(f"{repository} is gated. Accept its terms on huggingface.co, then run `hf auth login`.") from fault
    except errors.RevisionNotFoundError as fault:
        raise Error(f"{repository} has no such branch, tag or commit.") from fault
    except errors.RepositoryNotFoundError as fault:
        raise Error(f"There is no file or public repository named {repository}.") from fault
    except Exception as fault:  # its HTTP client's errors share no base with its own
        reason = str(fault).strip().partition("\n")[0]
        raise Error(f"Cannot {action} {repository} on the Hugging Face hub: {reason}") from fault
