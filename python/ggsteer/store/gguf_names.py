"""What a GGUF file's name tells: whether it is a model, its quantization, and the other parts of a split one."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from ..core.errors import Error

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
# Projectors, importance matrices and draft heads. "Model-MTP-Q4_0" is a whole model that has its head inside.
_HELPER = re.compile(r"(?i:mmproj|imatrix|^(mtp|eagle3|dflash|dspark)[-_])|(mtp|eagle3|dflash|dspark)-")


def first_parts(names: Iterable[str]) -> list[str]:
    """The models among these files, a split one by its first part."""
    models = (name for name in names if name.endswith(".gguf") and not _HELPER.search(PurePath(name).name))
    return sorted({shard_names(name)[0] for name in models})


def choose_gguf(names: list[str], quantization: str | None, place: str) -> list[str]:
    """The file, or the parts of the split file, that holds the wanted quantization."""
    models = first_parts(names)
    for wanted in [quantization] if quantization else ["Q4_K_M", "Q4_0", "Q8_0"]:
        pattern = re.compile(rf"(^|[-._/]){re.escape(wanted)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
        if matches := [name for name in models if pattern.search(name)]:
            return shard_names(min(matches, key=len))
    if quantization is None and len(models) == 1:
        return shard_names(models[0])
    raise Error(f"{place} has no {quantization or 'Q4_K_M'} file. Name one of its quantizations: {', '.join(models)}.")


def shard_names(name: str) -> list[str]:
    """All the parts of a split model, given any one."""
    match = _SHARD.search(name)
    if not match:
        return [name]
    return [f"{name[: match.start()]}-{part:05}-of-{match[2]}.gguf" for part in range(1, int(match[2]) + 1)]


def shards_of(model: Path) -> list[Path]:
    return list(map(Path, shard_names(str(model))))


def stem(name: str) -> str:
    return _SHARD.sub("", name).removesuffix(".gguf")
