"""How to install an optional part."""

import json
lazy from importlib.metadata import distributions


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
