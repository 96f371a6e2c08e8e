"""Each API through its makers' own client."""

import json

import anthropic
import openai
import pytest

import ggsteer
import tiny
from common import DATA
from ggsteer.core.probabilities import log_probabilities
from serving import serving

# Like SmolLM3's, it asks for calls in a form that it never writes itself.
TEMPLATE = (
    "{% if tools %}Call {{ tools | map(attribute='function') | map(attribute='name') | join(',') }} as "
    '<tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>{% endif %}'
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
FUNCTIONS = [{"name": name, "description": "", "parameters": CITY} for name in ("clock", "weather")]
CALLED = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
# The end if it may come, or else a call, with no white space in it.
CALLING = {"logit_bias": [[259, 100], [256, 50], [" \t\n", -100]], "temperature": 0}
LETTERS = {"logit_bias": dict.fromkeys(range(70, 80), 100), "temperature": 0}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    tokens = [token.replace("th", "<tool_call>Ċ") for token in tiny.token_texts()]
    return tiny.write_gguf(tmp_path_factory.mktemp("apis") / "caller.gguf", "llama", {"tokenizer.ggml.tokens": tokens})


@pytest.fixture
def model(path):
    with ggsteer.load(path, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def server(path, options):
    template = ["--chat-template", TEMPLATE, "--reasoning", "off"]
    with serving("-m", path, *options[2:], *template, "--api-key", "secret") as running:
        running.headers = {"Authorization": "Bearer secret"}
        yield running


@pytest.fixture
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0) as client:
        yield client


def prompt_of(server, messages, **more):
    return server.call("/apply-template", {"messages": messages, **more})[1]["prompt"]


def tokens_in(server, text):
    return len(server.call("/tokenize", {"content": text, "add_special": True})[1]["tokens"])


@pytest.mark.parametrize("line", (DATA / "cases" / "requests.jsonl").read_text("utf-8").splitlines(), ids=len)
def test_requests_that_real_clients_send(server, line):
    path, body = json.loads(line).values()
    status, answer = server.call(path, body | ({"logit_bias": {".": 100}} if "stop" in body else {}))
    assert status == 200
    if "grammar" in body:
        assert answer["content"] in ("ye", "no")
    elif "echo" in body:
        assert answer["choices"][0]["text"].startswith("One, two,")
    elif path == "/tokenize":
        assert server.call("/detokenize", answer)[1] == body


def test_every_api_is_steered_alike(server, gpt, claude):
    def written(model):
        asked = {"model": model, "extra_body": LETTERS}
        raw = {"model": model, "prompt": prompt_of(server, HI), "max_tokens": 12, **LETTERS}
        return {
            gpt.chat.completions.create(messages=HI, max_tokens=12, **asked).choices[0].message.content,
            gpt.responses.create(input="Hi", max_output_tokens=12, **asked).output_text,
            claude.messages.create(messages=HI, max_tokens=12, **asked).content[0].text,
            server.call("/completion", raw)[1]["content"],
            server.call("/v1/completions", raw)[1]["choices"][0]["text"],
        }

    plain, steered = written("some-other-model"), written("default+up:3")
    assert len(plain) == len(steered) == 1 and plain != steered


def test_a_tool_loop_in_chat(server, gpt):
    tools = [{"type": "function", "function": each} for each in FUNCTIONS]
    asked = {"model": "default+side:0.1", "messages": HI, "tools": tools, "max_tokens": 200, "extra_body": CALLING}
    asked["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
    (whole,) = gpt.chat.completions.create(**asked).choices
    with gpt.chat.completions.stream(**asked) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
        history = [*HI, choice.message.model_dump(), result]
        assert f"{CALLED}<|im_end|><|im_start|>tool\nrain" in prompt_of(server, history, tools=tools)


def test_a_tool_loop_in_responses(server, gpt):
    tools = [{"type": "function", **each} for each in FUNCTIONS]
    asked = {"model": "default", "tools": tools, "tool_choice": {"type": "function", "name": "weather"}}
    more = {"input": "Hi", "max_output_tokens": 200, "extra_body": CALLING}
    with gpt.responses.stream(**asked, **more) as stream:
        pieces = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        streamed = stream.get_final_response()
    assert json.loads("".join(pieces)) == {"city": "Oslo"}
    for response in (gpt.responses.create(**asked, **more), streamed):
        call = response.output[-1]
        assert (call.name, json.loads(call.arguments), response.status) == ("weather", {"city": "Oslo"}, "completed")
    history = [*HI, call, {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}]
    expected = [*HI, {"role": "assistant", "content": CALLED}, {"role": "tool", "content": "rain"}]
    counted = gpt.responses.input_tokens.count(model="default", input=history).input_tokens
    assert counted == tokens_in(server, prompt_of(server, expected))


def test_a_tool_loop_in_messages(server, claude):
    tools = [{"name": each["name"], "input_schema": CITY} for each in FUNCTIONS]
    asked = {"model": "default", "messages": HI, "tools": tools, "max_tokens": 200, "extra_body": CALLING}
    asked["tool_choice"] = {"type": "tool", "name": "weather"}
    with claude.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    for message in (claude.messages.create(**asked), streamed):
        call = message.content[-1]
        assert (message.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "rain"}
    history = [*HI, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    expected = [*HI, {"role": "assistant", "content": CALLED}, {"role": "tool", "content": "rain"}]
    counted = claude.messages.count_tokens(model="default", messages=history).input_tokens
    assert counted == tokens_in(server, prompt_of(server, expected))


def test_thoughts_come_apart_in_every_api(gpt, claude):
    extra = LETTERS | {"chat_template_kwargs": {"enable_thinking": True}, "thinking_budget_tokens": 4}
    message = gpt.chat.completions.create(model="m", messages=HI, max_tokens=16, extra_body=extra).choices[0].message
    assert len(message.reasoning_content) == 4 and message.content.isalpha()
    with gpt.responses.stream(model="m", input="Hi", max_output_tokens=16, extra_body=extra) as stream:
        response = stream.get_final_response()
    assert (response.output[0].content[0].text, response.output_text) == (message.reasoning_content, message.content)
    assert response.incomplete_details.reason == "max_output_tokens"
    thinking = {"type": "enabled", "budget_tokens": 4}
    with claude.messages.stream(model="m", messages=HI, max_tokens=16, thinking=thinking, extra_body=LETTERS) as stream:
        thought, text = (final := stream.get_final_message()).content
    assert (thought.thinking, text.text, final.stop_reason) == (
        message.reasoning_content,
        message.content,
        "max_tokens",
    )


def test_a_prefilled_turn_is_continued(server, gpt):
    begun = [{"role": "user", "name": "guest", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    assert prompt_of(server, begun) == "<|im_start|>userguest\nHi<|im_end|><|im_start|>assistant\n<think></think>Well"
    assert prompt_of(server, begun, add_generation_prompt=True).endswith("Well<|im_end|><|im_start|>assistant\n")
    rest, whole = (
        gpt.chat.completions.create(model="m", messages=begun, max_tokens=4, extra_body=LETTERS | {"echo": echo})
        for echo in (False, True)
    )
    assert whole.choices[0].message.content == f"Well{rest.choices[0].message.content}"


def test_echo_scores_a_prompt_as_evaluation_harnesses_expect(server, model, vectors):
    tokens = model.tokenizer.encode("Some text")
    expected = log_probabilities(next(model.logits([tokens[:1]], [tokens[1:]], vectors["up"])), tokens[1:])
    for stream in (False, True):
        body = {"prompt": [tokens], "echo": True, "logprobs": 1, "max_tokens": 0, "steer": "up", "stream": stream}
        answer = server.call("/v1/completions", body)[1]
        (choice,) = (json.loads(answer.split(b"\n")[0][6:]) if stream else answer)["choices"]
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert first is None and scores == pytest.approx(expected, abs=0.03) and choice["text"] == "<s>Some text"


def test_samplers_are_the_librarys(server, model):
    samplers = {
        "temperature": 2,
        "dry_multiplier": 0.8,
        "xtc_probability": 0.5,
        "typical_p": 0.9,
        "min_keep": 3,
        "seed": 7,
    }
    body = {"prompt": "abc", "n_predict": 20, "return_tokens": True, **samplers}
    expected = model.complete("abc", max_tokens=20, **samplers)
    assert server.call("/completion", body)[1]["tokens"] == [token.id for token in expected.tokens]
    rated = server.call("/completion", body | {"top_k": 3, "n_probs": 9, "post_sampling_probs": True})[1]
    for token in rated["completion_probabilities"]:
        assert len(token["top_probs"]) <= 3 and sum(each["prob"] for each in token["top_probs"]) == pytest.approx(1)


def test_zero_and_llama_cpps_own_defaults_change_nothing(server):
    def tokens(**more):
        return server.call("/completion", {"prompt": "a", "return_tokens": True, **more, "n_predict": 12})[1]["tokens"]

    plain = tokens(temperature=0)
    assert (
        tokens(temperature=0, logit_bias={plain[0]: 0}) == plain != tokens(temperature=0, logit_bias={plain[0]: False})
    )
    usual = server.call("/props")[1]["default_generation_settings"]["params"] | {"temperature": 5, "top_k": 40.0}
    assert tokens(**usual) != tokens(**usual)  # its seed means a random one
    assert server.call("/completion", {"prompt": "a", "temperature": 10**400})[0] == 400


def test_a_namespaced_call_that_is_cut_short_is_not_complete(gpt):
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [{"type": "function", **FUNCTIONS[1]}]}]
    asked = {"model": "m", "input": "Hi", "tools": tools, "tool_choice": "required", "extra_body": CALLING}
    (call,) = (whole := gpt.responses.create(**asked)).output
    assert (call.namespace, call.name, call.status) == ("sky", "weather", "completed")
    events = gpt.responses.create(**asked, stream=True, max_output_tokens=whole.usage.output_tokens - 17)
    assert [event.item.status for event in events if event.type == "response.output_item.done"] == ["incomplete"]


def test_fields_that_ask_for_nothing_are_accepted(server):
    """In the manner of SillyTavern, which sends the fields of every program that it knows."""
    own = {"prompt": "abc", "n_predict": 9, "repeat_penalty": 1.5, "seed": 1, "stop": ["zzz"]}
    again = {"max_new_tokens": 9, "rep_pen": 1.5, "sampler_seed": 1, "stopping_strings": ["zzz", ""], "num_ctx": 2048}
    off = {"tfs": 1, "top_a": 0, "negative_prompt": "", "banned_strings": [], "grammar": "", "add_bos_token": True}
    order = ["penalties", "top_k", "typ_p", "tfs_z", "typical_p", "top_p", "min_p", "temperature"]
    expected = server.call("/completion", own)[1]["content"]
    assert server.call("/completion", own | again | off | {"samplers": order})[1]["content"] == expected
    assert server.call("/completion", {"prompt": "abc"} | again)[1]["content"] == expected
    for name, value in [("top_a", 0.2), ("banned_strings", ["a"]), ("temprature", 0), ("lora", [{"id": 0}])]:
        status, answer = server.call("/completion", own | {name: value})
        assert (status, answer["error"]["param"]) == (400, name)


def test_refusals_reach_the_clients_as_their_own_errors(gpt, claude):
    image = {"type": "image", "source": {"type": "url", "url": "x"}}
    with pytest.raises(anthropic.BadRequestError, match="does not support 'image'"):
        claude.messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": [image]}])
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        gpt.responses.create(model="m", input="Hi", previous_response_id="resp_1")
    with pytest.raises(openai.BadRequestError, match="does not support 'web_search'"):
        gpt.responses.create(model="m", input="Hi", tools=[{"type": "web_search"}])
    with pytest.raises(openai.BadRequestError, match="exceeds the available context size") as refusal:
        gpt.responses.create(model="m", input="a" * 3000)
    assert refusal.value.code == "context_length_exceeded" and refusal.value.body["n_ctx"] == 2048


def test_a_stop_sequence_is_named_and_a_billing_header_leaves_the_cache_alone(claude):
    for stamp in ("aaaaa", "bbbbb"):
        system = f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};Be brief."
        extra = {"logit_bias": {"q": 100}}
        message = claude.messages.create(
            model="m", messages=HI, system=system, max_tokens=9, stop_sequences=["qq"], extra_body=extra
        )
    assert (message.stop_reason, message.stop_sequence, message.usage.input_tokens) == ("stop_sequence", "qq", 1)


def test_a_turn_keeps_the_steering_that_it_was_written_under(server):
    def ask(messages, steer, **more):
        body = {"messages": messages, "steer": steer, "max_tokens": 20, "logprobs": True, **LETTERS, **more}
        answer = server.call("/v1/chat/completions", body)[1]
        (choice,) = answer["choices"]
        return choice["message"], choice["logprobs"]["content"][0]["logprob"], answer["timings"]

    first, _, timings = ask(HI, "up")
    history = [*HI, first | {"steer": "up"}, *HI]
    _, warm, again = ask(history, "side")
    assert again["cache_n"] >= timings["prompt_n"] + timings["cache_n"] + 19
    assert warm == pytest.approx(ask(history, "side", cache_prompt=False)[1], abs=0.02)
    assert warm != pytest.approx(ask([*HI, first, *HI], "side")[1], abs=0.02)
