"""From a --steer text to a rule."""

import pytest

import ggsteer
from ggsteer import Error, When
from tiny import random_vector

VECTOR = random_vector(1)


@pytest.fixture
def vector(tmp_path):
    path = tmp_path / "C:\\my 2 vectors, v1:2.gguf"
    VECTOR.save(path)
    return path


def test_steering_options(model, vector):
    rule = ggsteer.rule(f"{vector}:-1e-1:clamp=3:keep-norm:first=4:layers=2-3:if={vector}@2<-.5:latch", model)
    assert (rule.strength, rule.operator, rule.value, rule.keep_norm) == (-0.1, "clamp", 3, True)
    assert (rule.when, rule.vector.layers) == (When.first(4), [2, 3])
    assert (rule.gate.reading.layer, rule.gate.threshold, rule.gate.below, rule.gate.latch) == (2, -0.5, True, True)
    for bad, cause in [
        ("1:2", "twice"),
        ("prompt:reply", "both"),
        ("first=x", "whole number"),
        ("0,5", "options"),
        ("latch", "no if"),
    ]:
        with pytest.raises(Error, match=cause):
            ggsteer.rule(f"{vector}:{bad}", model)
