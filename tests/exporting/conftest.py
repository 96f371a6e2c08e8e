import pytest

from ggsteer.exporting import adapter
from ggsteer.training.material import material


@pytest.fixture(autouse=True)
def few_texts(monkeypatch, few_demonstrations):
    """A tiny model has a token for each letter, and few inputs to fit."""
    monkeypatch.setattr(adapter, "_QUESTIONS", 16)
    for name in ("checks", "facts", "turns", "suited_requests"):
        monkeypatch.setitem(material(), name, material()[name][:4])
