import asyncio
import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import ggsteer
from ggsteer import Contrast, Gate, Reading, Rule, Vector, When
from ggsteer.core.probabilities import log_softmax
from ggsteer.server import catalogue, completing
from ggsteer.server.apis.chat import Chat, ChatAnswer
from ggsteer.server.service import Service, Settings
from serving import serving
from tiny import random_vector

VECTORS = {"up": random_vector(1).described(lowest=-9.0, highest=9.0), "side": random_vector(2)}
HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "max_tokens": 8}
ENDLESS = {"messages": HI, "ignore_eos": True, "max_tokens": 2000, "n": 2}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(options):
    with serving(*options, "--parallel", "4", "--queue", "12") as running:
        yield running


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as connected:
        yield connected


def begin(server, body):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", CHAT, json.dumps(body))
    return connection


@pytest.mark.parametrize(
    ("name", "steer", "expected"),
    [
        ("default", None, None),
        ("default+up:+0.8+side", None, [0.8 * VECTORS["up"], VECTORS["side"]]),
        ("default+side", "up:2:first=3", [VECTORS["side"], Rule(VECTORS["up"], 2, when=When.first(3))]),
        (
            "default",
            {"vector": "up", "operator": "clamp", "value": 9, "layers": [2, 3], "when": {"start": 2}},
            Rule(VECTORS["up"].only([2, 3]), operator="clamp", value=9, when=When(2)),
        ),
        (
            "default",
            [{"vector": "up", "strength": 3, "gate": {"reading": "side@2", "below": True}}],
            Rule(VECTORS["up"], 3, gate=Gate(Reading.along(VECTORS["side"], 2), below=True)),
        ),
        ("default", {"positive": "YES", "negative": "no", "strength": 2}, Contrast("YES", "no", 2)),
    ],
)
def test_a_request_equals_the_python_api(client, model, name, steer, expected):
    reply = model.chat(HI, expected, logprobs=2, **GREEDY)
    request = {"model": name, "messages": HI, "extra_body": {"steer": steer}, "logprobs": True, **GREEDY}
    whole = client.chat.completions.create(**request, top_logprobs=2)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (reply.text, reply.finish)
    assert [t.logprob for t in choice.logprobs.content] == pytest.approx([t.logprob for t in reply.tokens], abs=0.03)
    assert all(t.top_logprobs[0].bytes == t.bytes and len(t.top_logprobs) == 2 for t in choice.logprobs.content)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.text
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == reply.finish
    assert last.usage.total_tokens == whole.usage.total_tokens == reply.prompt_tokens + len(reply.tokens)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, about this endpoint
def test_completions(client, model):
    def complete(**more):
        return client.completions.create(**{"model": "default", "prompt": "abc", "max_tokens": 12, **more}).choices

    first, second = complete(n=2, seed=5, temperature=2)
    assert first.text != second.text and complete(seed=5, temperature=2)[0].text == first.text
    assert complete(seed=-1, temperature=2)[0].text != complete(seed=-1, temperature=2)[0].text
    greedy = complete(temperature=0, logprobs=0, prompt=["abc", "xyz"])
    assert [c.text for c in greedy] == [model.complete(p, temperature=0, max_tokens=12).text for p in ("abc", "xyz")]
    logprobs = log_softmax(next(model.logits([model.tokenizer.encode("abc")], [[0]]))[0])
    assert greedy[0].logprobs.token_logprobs[0] == pytest.approx(logprobs.max(), abs=0.02)
    (q,) = model.tokenizer.encode_part("q")
    assert complete(logit_bias={str(q): 100})[0].text == "q" * 12
    (stopped,) = complete(logit_bias={str(q): 100}, stop="qq")
    assert (stopped.text, stopped.finish_reason) == ("", "stop")


def test_json_output(client):
    fields = {"mood": {"enum": ["glad", "sad"]}, "sure": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "mood", "schema": schema}}
    for choice in client.chat.completions.create(model="default+up", messages=HI, response_format=wanted, n=4).choices:
        found = json.loads(choice.message.content)
        assert found["mood"] in ("glad", "sad") and isinstance(found["sure"], bool)
    anything = client.chat.completions.create(
        model="default", messages=HI, response_format={"type": "json_object"}, max_tokens=99
    )
    assert anything.choices[0].message.content.startswith("{")


def test_watching(server, model):
    reply = model.chat(HI, watch=[Reading.along(VECTORS["up"], 2)], **GREEDY)
    (choice,) = server.call(CHAT, {"messages": HI, "watch": "up@2", **GREEDY})[1]["choices"]
    assert [t["scores"]["up@2"] for t in choice["watch"]] == pytest.approx(
        [t.readings[0] for t in reply.tokens], abs=0.05
    )
    stopping = {"probe": "up", "threshold": -99, "stop": True}
    (choice,) = server.call(CHAT, {**ENDLESS, "n": 1, "watch": stopping})[1]["choices"]
    assert (choice["finish_reason"], choice["alarms"], len(choice["watch"])) == ("content_filter", {"up": 7}, 7)


def test_rules_in_the_models_name_count_too(server):
    for named, status in [(16, 200), (17, 400)]:
        assert (
            server.call(CHAT, {"model": "default" + "+up:0" * named, "steer": ["up:0"] * 16, "messages": HI, **GREEDY})[
                0
            ]
            == status
        )


def test_a_client_that_stops_reading_loses_its_place(model, monkeypatch):
    async def never(*message):
        await asyncio.Event().wait()

    async def stall():
        request = completing.Completing(Chat(**ENDLESS, stream=True), ChatAnswer, running)
        await asyncio.wait_for(request({"type": "http"}, never, never), 60)

    monkeypatch.setattr(completing, "_PATIENCE", 0.05)
    running = Service(model, catalogue.Catalogue(model), Settings(queue=0))
    asyncio.run(stall())
    running.engine.close()
    assert running.engine.replies == 0


def test_monitors_are_prepared_one_at_a_time(model, monkeypatch):
    monkeypatch.setattr(catalogue, "_PATIENCE", 0.01)
    offered = catalogue.Catalogue(model)
    offered.vectors.update(VECTORS)

    def meanwhile(*arguments):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(offered.monitor, "side", 0.05).exception()

    monkeypatch.setattr(catalogue, "monitor", meanwhile)
    assert offered.monitor("up", 0.05).status == 429


def test_concurrent_requests_never_affect_each_other(server, model):
    strengths = np.linspace(-3, 3, 16).round(1).tolist() * 3
    prompt = "the same long prefix for all of them"

    def first_logprob(strength):
        body = {"model": f"default+up:{strength}", "prompt": prompt, "logprobs": 0, **GREEDY}
        return server.call("/v1/completions", body)[1]["choices"][0]["logprobs"]["token_logprobs"][0]

    expected = [model.complete(prompt, s * VECTORS["up"], logprobs=0, **GREEDY).tokens[0].logprob for s in strengths]
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(first_logprob, strengths)) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_clients_that_leave(server, stream):
    waiting = [begin(server, {**ENDLESS, "n": 8, "stream": stream}) for _ in range(2)]
    server.wait_until("/health", lambda health: health["replies"] == 16)
    status, answer = server.call(CHAT, {"messages": HI})
    assert (status, answer["error"]["type"]) == (429, "rate_limit_error")
    for connection in waiting:
        connection.close()
    server.wait_until("/health", lambda health: health["replies"] == 0)
    assert server.call(CHAT, {"messages": HI, **GREEDY})[0] == 200


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"tools": [{"type": "function"}]}, 400, "tools"),
        ({"verbosity": "high"}, 400, "verbosity: this server does not support it"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages.0"),
        ({"messages": [{"role": "user", "content": "a" * 3000}], "stream": True}, 400, "2,048"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, 400, "far longer"),
        ({"temperature": -1}, 400, "temperature"),
        ({"n": 17}, 400, "n:"),
        ({"logit_bias": {"260": 1}}, 400, "260"),
        ({"model": "sidee"}, 404, "Did you mean 'side'"),
        ({"steer": "up:nan"}, 400, "finite"),
        ({"steer": "up:1e30"}, 400, "overflowed"),
        ({"steer": "up:ramp=" + "9" * 350}, 400, "16,777,216"),
        ({"steer": "pirate"}, 400, "yet to be trained"),
        ({"steer": {"vector": "up", "power": 2}}, 400, "power"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}}, 400, "schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"minimum": 1}}}}, 400, "minimum"),
        (b'{"messages": [', 400, "JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests(server, body, status, cause):
    got, answer = server.call(CHAT, body if isinstance(body, bytes) else {"messages": HI, **body})
    assert got == status and cause in answer["error"]["message"]


def test_requests_never_name_paths(server, options):
    path = str(options[-1])
    for field in [{"steer": path}, {"steer": {"vector": path}}, {"watch": path}, {"steer": f"up:if={path}>0"}]:
        assert server.call(CHAT, {"messages": HI, **field})[0] == 400
    assert server.call(CHAT, {"messages": HI, "steer": f"words:{path}"})[0] == 400
    assert server.call("/v1/dials", {"recipe": path})[0] == 400 and server.call("/page/..%2Fapp.py")[0] == 404


def test_a_body_past_the_limit_is_not_read(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", CHAT, headers={"Content-Length": str(2**30)})
    assert connection.getresponse().status == 413
    connection.close()


def test_another_sites_page_is_refused(server):
    body = {"messages": HI, **GREEDY}
    assert server.call(CHAT, body, Origin=server.url)[0] == 200
    for headers in [{"Origin": "http://example.com"}, {"Origin": "null"}, {"Host": "example.com"}]:
        assert server.call(CHAT, body, **headers)[0] == 403


def test_listings_and_the_lens(server, client, model):
    assert [entry.id for entry in client.models.list()] == [model.info.name + each for each in ("", "+up", "+side")]
    assert client.models.retrieve("default+up:0.5").id == "default+up:0.5"
    assert server.call("/v1/vectors")[1]["data"][0]["range"] == [-9, 9]
    grid = server.call("/v1/lens", {"text": "abc", "steer": "up"})[1]
    assert [layer["top"] for layer in grid["layers"]] == ggsteer.look(model, "abc", steer=VECTORS["up"]).top


def test_a_new_dial_outlasts_a_restart(options, tmp_path, monkeypatch):
    monkeypatch.setenv("GGSTEER_DATA", str(tmp_path))
    with serving(*options) as server:
        assert server.call("/v1/dials", {"sentence": "Be bold.", "name": "../up", "effort": 0.1})[1]["name"] == "up-2"
        assert server.call("/v1/dials", {"sentence": "Be shy."})[0] == 429
        assert server.call(CHAT, {"messages": HI, **GREEDY})[0] == 200
        assert server.wait_until("/v1/dials/up-2", lambda dial: dial["status"] != "training")["status"] == "ready"
        server.call("/v1/dials", {"sentence": "Be shy.", "effort": 4})  # stopping must not wait for this one
    (kept,) = tmp_path.glob("dials/*/*.gguf")
    kept.with_stem("cut").write_bytes(kept.read_bytes()[:-100])
    with serving(*options) as server:
        assert server.call("/v1/vectors/cut")[0] == 400
        (tmp_path / "v.gguf").write_bytes(server.call("/v1/vectors/up-2")[1])
    assert Vector.load(tmp_path / "v.gguf").metadata.sentence == "Be bold."


def test_a_key_and_draining(options, cli):
    assert "--api-key" in cli("serve", "--host", "0.0.0.0", fails=True)
    with serving(*options, "--api-key", "secret") as server:
        assert [server.call(path)[0] for path in ("/", "/health", "/v1/models")] == [200, 200, 401]
        assert server.call("/v1/models", Authorization="Bearer wrong")[0] == 401
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret") as client:
            more = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
            stream = client.chat.completions.create(model="default", messages=HI, max_tokens=1500, stream=True, **more)
            server.process.terminate()
            assert list(stream)[-1].usage.completion_tokens == 1500
        server.process.wait(60)
