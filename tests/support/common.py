import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
PEERS = ROOT / "build" / "peers" / "bin"  # from `make peers`
LLAMA_CPP = ROOT / "build" / "source" / "vendor" / "llama.cpp"  # likewise
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is a comet?", "How do I wash a window?", "Tell me about Norway.", "Why do we yawn?"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(*arguments, before="", **options):
    """Runs ggsteer in a process of its own, after the statements in `before`."""
    script = f"import sys\n{before}\nfrom ggsteer.cli import main\nsys.exit(main())"
    return subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True, **options
    )


def stacked(vector):
    return np.array(list(vector.directions.values()))
