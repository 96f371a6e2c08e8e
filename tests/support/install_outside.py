"""Installs ggsteer as a user would, into a clean environment, and uses it there: `make test-install`."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from common import ROOT

kind, installer = sys.argv[1:3]
wheels = Path(sys.argv[3]).resolve()  # which spare compiling llama.cpp again


def run(*command, **options):
    return subprocess.run(list(map(str, command)), cwd=folder, text=True, **{"check": True, **options})


with tempfile.TemporaryDirectory() as folder:
    source = f"git+{ROOT.as_uri()}"
    if kind != "git":
        run(sys.executable, "-m", "build", f"--{kind}", "--no-isolation", "-o", "dist", ROOT, stdout=subprocess.DEVNULL)
        (source,) = Path(folder, "dist").iterdir()
    venv.create(Path(folder, "env"), with_pip=installer == "pip")
    python, ggsteer = (Path(folder, "env", "bin", name) for name in ("python", "ggsteer"))
    install = {"pip": [python, "-m", "pip", "install"], "uv": ["uv", "pip", "install", "--python", python]}[installer]
    run(*install, "--quiet", *wheels.glob("*.whl"), source)
    assert run(python, "-c", "import torch", check=False, capture_output=True).returncode

    chat = [ggsteer, "chat", "--temp", "0", "-n", "32", "--watch", "happiness"]
    plain, steered = (
        run(*chat, *s, input="How do I make soup?\n", capture_output=True) for s in ([], ["--steer", "pirate"])
    )
    assert plain.stdout != steered.stdout and "Training" not in steered.stderr, steered.stderr
    run(ggsteer, "lens", "show", "-p", "Hello", "-o", "grid.html", capture_output=True, input="")
    assert 'pip install "ggsteer[serve] @ ' in run(ggsteer, "serve", check=False, capture_output=True).stderr
    assert list(Path(folder, "env").rglob("ggsteer/server/page/index.html"))
    print(f"Installed from {kind} with {installer}, without PyTorch: {steered.stdout.strip()}")
