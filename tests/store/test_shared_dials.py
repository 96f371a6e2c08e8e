"""`push` and `--steer USER/REPO`, against a mock of the hub."""

import shlex

import pytest
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt

import ggsteer
import mock_hub
import tiny
from ggsteer import Error, Vector
from ggsteer.cli import parser
from ggsteer.evaluation.measures import prompt_sets

SENTENCE = "-Be <b>bold</b>; $(it's) fine.\n# Not a heading"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub.running() as running:
        settings = {"ENDPOINT": running.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = running.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HF_HUB_DISABLE_XET": True, "HF_HUB_ETAG_TIMEOUT": 10}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", mock_hub.TOKEN)
        monkeypatch.setitem(prompt_sets(), "tasks", prompt_sets()["tasks"][:2])
        yield running


@pytest.fixture
def push(cli, gguf_of, tmp_path):
    def pushed(kind, seed, *more, fails=False):
        with ggsteer.load(gguf_of(kind), threads=1) as model:
            vector = Vector(tiny.random_vector(seed).directions, model.info.metadata()).described(sentence=SENTENCE)
        vector.save(tmp_path / "v.gguf")
        said = cli("push", tmp_path / "v.gguf", "me/bold", "-m", gguf_of(kind), "-t", "1", *more, fails=fails)
        return said if fails or more else vector

    return pushed


def fetched(path, source="me/bold"):
    with ggsteer.load(path, threads=1) as model:
        return ggsteer.rule(source, model)


def test_each_model_gets_the_file_that_was_made_for_it(hub, push, gguf_of):
    first = push("llama", 1)
    files = hub.repositories["me/bold"]
    assert fetched(gguf_of("llama")).vector.digest == first.digest and hub.private == {"me/bold"}
    files["README.md"] += b"\nMy own note.\n"
    with pytest.MonkeyPatch.context() as patch:  # the tiny models' final norms are alike
        patch.setattr("ggsteer.core.model_info.ModelInfo.identity", "0123456789abcdef")
        other = push("qwen3", 2)
        assert fetched(gguf_of("qwen3")).vector.digest == other.digest
    again = push("llama", 3)
    rule = fetched(gguf_of("llama"), "me/bold:0.5")
    assert (rule.vector.digest, rule.strength, len(files)) == (again.digest, 0.5, 3)

    card = ModelCard(files["README.md"].decode())
    html = MarkdownIt().enable("table").render(card.text)
    assert card.data.tags == ["ggsteer", "control-vector"] and "My own note." in html
    assert (html.count("<h1>"), html.count("<h2>"), html.count("<table>"), html.count("<h3>")) == (1, 2, 2, 6)
    assert "&lt;b&gt;bold" in html and "<b>" not in html


def test_another_models_dial_is_refused_with_the_command_that_trains_it(hub, push, model):
    push("llama", 1)
    with pytest.raises(Error, match="was made for llama, not") as refusal:
        model.parts("me/bold")
    _, *words = shlex.split(str(refusal.value).partition("for this one: ")[2])
    arguments = parser(words).parse_args(words)
    assert (arguments.sentence.strip(), arguments.model) == (SENTENCE, model.weights.path)


def test_other_tools_repositories_and_models_are_told_apart(hub, model, tmp_path):
    tiny.random_vector(1).save(file := tmp_path / "v.gguf")
    hub.repositories["them/many"] = {"a.gguf": file.read_bytes(), "sub/b.gguf": file.read_bytes()}
    hub.repositories["them/model"] = {"model.gguf": bytes(2**25 + 1)}
    assert model.parts("them/many/sub/b.gguf")[0].vector.digest == tiny.random_vector(1).digest
    for source, cause in [("them/many", "several dials"), ("them/model", "holds no dial"), ("them/none", "no file or")]:
        with pytest.raises(Error, match=cause):
            model.parts(source)
    assert "model.gguf" not in hub.downloads
    with pytest.raises(Error, match="neither a file nor in the library"):
        model.parts("tests/mistyped")


def test_nothing_is_uploaded_on_a_dry_run_or_without_a_token(hub, push, monkeypatch):
    assert "facts and arithmetic" in push("llama", 1, "--dry-run")[0]
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "me/bold" in push("llama", 1, fails=True)
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    assert "hf auth login" in push("llama", 1, fails=True) and not hub.repositories
