import pytest

from tiny import random_vector


@pytest.fixture(scope="session")
def vectors():
    return {"up": random_vector(1).described(lowest=-9.0, highest=9.0), "side": random_vector(2)}


@pytest.fixture(scope="session")
def options(checkpoint, vectors, tmp_path_factory):
    """Those of `serve` for the tiny model with `vectors`."""
    folder = tmp_path_factory.mktemp("served")
    for name, vector in vectors.items():
        vector.save(folder / f"{name}.gguf")
    return ["-m", f"{checkpoint}:F16", *(part for name in vectors for part in ("--vector", folder / f"{name}.gguf"))]
