"""The comparison of a device with the CPU notices each kind of fault."""

from dataclasses import replace

import pytest

from ggsteer import Error
from ggsteer.evaluation.agreement import Agreement


@pytest.fixture
def agreement(model):
    with model.backend.on_cpu() as reference:
        yield Agreement(model, reference)


def test_one_steering_for_a_whole_batch(model, agreement, monkeypatch):
    assert agreement.steering() < 0.02
    monkeypatch.setattr(model, "branches", lambda texts, steers: model.backend.branches(texts, steers[:1] * len(texts)))
    with pytest.raises(Error, match="Steering's effect differs from the CPU's by 100%"):
        agreement.steering()


def test_the_wrong_layers(model, agreement, monkeypatch):
    def run_capture(capture, receive):
        model.backend.run_capture(replace(capture, layers=[layer - 1 for layer in capture.layers]), receive)

    assert agreement.reading() < 0.02
    monkeypatch.setattr(model, "run_capture", run_capture)
    with pytest.raises(Error, match="What is read differs"):
        agreement.reading()


def test_a_doubled_gradient(model, agreement, monkeypatch):
    def doubled(tokens, add):
        logits = model.backend.differentiable("cpu")(tokens, add)
        return 2 * logits - logits.detach()

    assert agreement.gradient("cpu") < 0.02
    monkeypatch.setattr(model, "differentiable", lambda device: doubled)
    with pytest.raises(Error, match="The gradient differs from the CPU's by 100%"):
        agreement.gradient("cpu")
