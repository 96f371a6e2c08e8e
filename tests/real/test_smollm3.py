"""SmolLM3-3B itself, beside llama-server: `make test-smollm3`. It downloads 6 GB, and uses your own cache."""

import json
import subprocess
import time
from contextlib import contextmanager, suppress

import anthropic
import py3langid
import pytest

import ggsteer
from common import LLAMA_CPP, PEERS, command, free_port
from ggsteer.contrast.examples import exchange
from serving import Server, serving

MODEL = "HuggingFaceTB/SmolLM3-3B:Q4_0"
WITH_TOOLS = LLAMA_CPP / "models" / "templates" / "Qwen-Qwen3-0.6B.jinja"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The weather in a city.", "parameters": CITY}}
]
PAIRS = [
    ("Le chat dort sur le canapé.", "The cat is sleeping on the sofa."),
    ("Il fait très beau aujourd'hui.", "The weather is very nice today."),
    ("Je pense que tu as raison.", "I think that you are right."),
    ("Nous allons au marché demain.", "We are going to the market tomorrow."),
    ("Voici une bonne réponse.", "Here is a good answer."),
    ("Ce livre est vraiment long.", "This book is really long."),
]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


@contextmanager
def llama_server(*options):
    port = free_port()
    arguments = [PEERS / "llama-server", "--port", str(port), "-c", "2048", "--no-warmup", *options]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(process, f"http://127.0.0.1:{port}")
            for _ in range(600):
                with suppress(OSError):
                    if server.call("/health")[0] == 200:
                        break
                time.sleep(0.2)
            yield server
        finally:
            process.kill()


@pytest.mark.parametrize("template", [None, WITH_TOOLS])
def test_prompts_are_llama_servers(template):
    call = {"id": "abc123xyz", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    hello = turn("user", "Hello")
    cases = [
        ([hello], None),
        ([turn("system", "Be brief."), hello, turn("assistant", "Yes?", reasoning_content="Hm."), hello], None),
        ([hello, turn("assistant", "Well")], None),
        ([hello, turn("assistant", "", tool_calls=[call]), turn("tool", "7 °C", tool_call_id=call["id"])], TOOLS),
    ]
    with (
        ggsteer.load(MODEL, chat_template=template and template.read_text("utf-8")) as model,
        llama_server("-m", model.weights.path, *(["--chat-template-file", template] if template else [])) as server,
    ):
        for messages, tools in cases if template else cases[:-1]:  # llama-server drops its own template's past calls
            for reasoning, variables in [("auto", {}), ("off", {"enable_thinking": False})]:
                body = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
                prompt = server.call("/apply-template", body)[1]["prompt"]
                expected = server.call("/tokenize", {"content": prompt, "add_special": True})[1]["tokens"]
                options = {"tools": tools, "reasoning": reasoning}
                assert model.request(messages, None, None, False, [], options).tokens == expected


def test_it_thinks_in_english_and_is_steered_to_answer_in_french(tmp_path):
    with ggsteer.load(MODEL) as model:
        examples = [[exchange("Say something.", text) for text in pair] for pair in PAIRS]
        ggsteer.train(model, examples, read="reply", layers=[22, 26], calibrate=False).save(tmp_path / "french.gguf")
    asked = ["-p", "Say hello.", "-sys", "Be brief.", "--temp", "0", "-n", "400", "--json"]
    done = command("run", "-hf", MODEL, *asked, "--steer", f"{tmp_path / 'french.gguf'}:answer", input="")
    reply = json.loads(done.stdout)
    assert [py3langid.classify(reply[part])[0] for part in ("reasoning", "text")] == ["en", "fr"]


def test_it_calls_a_tool_through_the_server_and_uses_the_result():
    system = "You are a helpful assistant. Once you have a tool's result, answer the user in a sentence."
    messages = [turn("user", "Do I need an umbrella in Oslo?")]
    tools = [{"name": "weather", "description": "The weather in a city.", "input_schema": CITY}]
    asked = {"model": "any", "system": system, "tools": tools, "max_tokens": 40}
    with (
        serving("-hf", MODEL, "--reasoning", "off", "--temp", "0", "-c", "1024") as server,
        anthropic.Anthropic(base_url=server.url, api_key="none") as client,
    ):
        with client.messages.stream(messages=messages, **asked) as stream:
            call = stream.get_final_message().content[-1]
        assert (call.name, call.input) == ("weather", {"city": "Oslo"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": '{"sky": "rain", "celsius": 7}'}
        messages += [turn("assistant", [call]), turn("user", [result])]
        assert "rain" in client.messages.create(messages=messages, **asked).content[0].text
