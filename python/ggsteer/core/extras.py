"""The optional parts: whether one is there, and how to install it."""

import importlib.util
import json
lazy from importlib.metadata import distributions

from .errors import Error

_EXTRAS = {
    "train": ["torch", "transformers", "accelerate"],
    "plot": ["matplotlib"],
    "serve": ["fastapi", "uvicorn", "prometheus_client"],
    "bench": ["torch", "transformers", "matplotlib", "py3langid"],
}


def has_extra(extra: str) -> bool:
    return all(importlib.util.find_spec(module) for module in _EXTRAS[extra])


def require_extra(extra: str, purpose: str) -> None:
    if not has_extra(extra):
        raise Error(f"{purpose} needs the {extra} extra. Run: {install_command(extra)}")


def install_command(extra: str) -> str:
    """From wherever this copy came, since the bare name is not ours on PyPI."""
    records = (each.read_text("direct_url.json") for each in distributions(name="ggsteer"))
    origin = json.loads(next(filter(None, records), "{}"))
    if "url" not in origin:
        return f'pip install ".[{extra}]" in ggsteer\'s folder'
    url = origin["url"]
    if "vcs_info" in origin:
        url = f"{origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}"
    return f'pip install "ggsteer[{extra}] @ {url}"'
