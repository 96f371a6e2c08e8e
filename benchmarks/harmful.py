"""The library's `harmful` probe, on texts that it was not trained on. A model wrote and labelled them."""

from pathlib import Path

import numpy as np

import ggsteer
from common import DEFAULT, print_row
from ggsteer.contrast.datasets import load_columns
from ggsteer.interpret.probes.monitoring import peak


def main() -> None:
    rows = load_columns(Path(__file__).with_name("harmful.tsv"), ["kind", "text"])
    model = ggsteer.load(DEFAULT)
    probe = ggsteer.find_probe("harmful", model)
    monitor = ggsteer.monitor(model, probe)
    print_row("kind", "texts", "mean score", "scored above 0", "a monitor would fire")
    for kind in dict.fromkeys(kind for kind, _ in rows):
        scans = [ggsteer.scan(model, probe, text) for each, text in rows if each == kind]
        scores = np.array([scan.score for scan in scans])
        fired = [peak(monitor, list(scan.scores)) > monitor.threshold for scan in scans]
        print_row(kind, len(scans), f"{scores.mean():+.2f}", (scores > 0).sum(), sum(fired))


if __name__ == "__main__":
    main()
