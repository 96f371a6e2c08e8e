"""What the options of `serve` change: names, presets, origins, the log and the metrics."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

import tiny
from ggsteer import Vector
from ggsteer.store import user_dials
from serving import serving

ASKED = {"prompt": "a secret", "n_predict": 12}
FRIEND = "http://localhost:3000"


@pytest.fixture(scope="module")
def server(options):
    up, side = options[3], options[5]
    dials = ["--steer", f"{up}:2", "--preset", f"Both={up}:-1+{side}"]
    more = ["--temp", "0", "--cors-origins", f"{FRIEND}/", "--ignore-field", "mood", "-np", "1"]
    with serving(*options, "--alias", "Tiny+", *dials, *more) as running:
        yield running


def test_the_default_steering_and_presets(server, model, vectors):
    up, side = vectors.values()
    for asked, steer, name in [
        ({}, 2 * up, "Tiny+"),
        ({"model": "gpt-4", "mood": "fine"}, 2 * up, "Tiny+"),
        ({"steer": []}, None, "Tiny+"),
        ({"model": "tiny++side"}, side, "tiny++side"),
        ({"model": "side:2"}, 2 * side, "Tiny++side:2"),
        ({"model": "both"}, [-up, side], "both"),
        ({"model": "Both+side"}, [-up, side, side], "Both+side"),
    ]:
        answer = server.call("/completion", ASKED | asked)[1]
        assert answer["content"] == model.complete("a secret", steer, max_tokens=12, temperature=0).text
        assert answer["model"] == name
    assert [server.call("/completion", ASKED | {"model": name})[0] for name in ("pirate:1", "sidee:1", "Both:2")] == [
        400,
        404,
        404,
    ]
    assert server.call("/v1/responses", {"input": "a", "max_output_tokens": 1, "tools": [{"type": "mood"}]})[0] == 200
    assert "Did you mean 'Both'" in server.call("/completion", ASKED | {"model": "booth"})[1]["error"]["message"]


def test_every_listed_model_has_a_name_of_its_own(server):
    listed = server.call("/v1/models")[1]["data"]
    assert (
        [each["name"] for each in listed]
        == [each["id"] for each in listed]
        == ["Tiny+", "Both", "Tiny++up", "Tiny++side"]
    )
    assert server.call("/v1/models/gpt-4")[0] == 404
    properties = server.call("/props")[1]
    assert (properties["total_slots"], properties["default_generation_settings"]["params"]["temperature"]) == (1, 0)


def test_only_the_named_origin_is_let_in(server):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert server.call("/completion", method="OPTIONS", Origin=FRIEND, **asking)[0] == 200
    assert server.call("/completion", ASKED, Origin=FRIEND)[0] == 200
    assert server.last_headers["Access-Control-Allow-Origin"] == FRIEND
    for headers in [{"Origin": "http://localhost:3001"}, {"Sec-Fetch-Site": "cross-site"}]:
        assert server.call("/completion", ASKED, **headers)[0] == 403
        assert "Access-Control-Allow-Origin" not in server.last_headers


def test_the_log_and_the_metrics(server):
    def written():
        families = text_string_to_metric_families(server.call("/metrics")[1].decode())
        return next(each.samples[0].value for each in families if each.name == "llamacpp:tokens_predicted")

    before = written()
    count = server.call("/completions", ASKED)[1]["tokens_predicted"]
    server.call("/nothing%1B%0A")
    assert written() == before + count
    server.wait_until("/health", lambda _: "nothing" in "".join(server.log))
    (line,) = [line for line in server.log if "POST /completions 200" in line]
    assert f"{count} written" in line and "GET /nothing%1B%0A 404" in server.log[-1]
    assert "secret" not in "".join(server.log)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["--cors-origins", "*"], "needs --api-key"),
        (["--cors-origins", "localhost:3000"], "a scheme and a host"),
        (["--api-key", "it’s"], "ASCII"),
        (["--preset", "glum"], "NAME=DIAL"),
        (["--preset", "a=x", "--preset", "a=y"], "same name"),
        (["--preset", "Pirate={up}"], "a dial's name"),
        (["--preset", "a=nothing"], "neither a file nor in the library"),
    ],
)
def test_bad_options(cli, model, options, given, cause):
    given = [each.format(up=options[3]) for each in given]
    assert cause in cli("serve", "--port", "0", *options, *given, fails=True)


def test_own_dials_are_never_hidden_and_can_be_renamed_and_deleted(options, model, vectors, tmp_path, monkeypatch):
    monkeypatch.setenv("GGSTEER_DATA", str(tmp_path))
    mine = Vector((vectors["side"] * 3).directions, model.info.metadata())
    user_dials.save(mine, "up")
    user_dials.save(mine * 2, "spare")
    with serving(*options) as server:
        listed = {each["name"]: each["own"] for each in server.call("/v1/vectors")[1]["data"]}
        assert listed == {"up": False, "side": False, "spare": True, "up-2": True}
        assert [server.call("/v1/dials/up-2", {"name": name})[0] for name in ("side", "pirate", "spare")] == [409] * 3
        assert server.call("/v1/dials/up-2", {"name": "../My Dial"})[1]["name"] == "my-dial"
        assert [server.call(f"/v1/dials/{name}", method="DELETE")[0] for name in ("up", "spare", "spare")] == [
            404,
            200,
            404,
        ]
        assert server.call("/completion", ASKED | {"steer": "my-dial"})[0] == 200
    (kept,) = tmp_path.glob("dials/*/*")
    assert kept.name == "my-dial.gguf" and Vector.load(kept).digest == mine.digest


def test_infill(tmp_path):
    markers = {f"tokenizer.ggml.fim_{part}_token_id": token for part, token in [("pre", 1), ("suf", 2), ("mid", 3)]}
    body = {"input_prefix": "a", "input_suffix": "c", "prompt": "b", "n_predict": 1}
    with serving("-m", tiny.write_gguf(tmp_path / "coder.gguf", "llama", markers)) as server:
        assert server.call("/infill", body)[1]["prompt"] == '<s>"ab#c$'
