"""Templates, reasoning and tool calls. A scripted model writes the replies, so every part of them is known."""

import io
import json
import os
import sys

import gguf
import numpy as np
import pytest

import ggsteer
import tiny
from common import LLAMA_CPP
from ggsteer import Error, Reading, Rule
from ggsteer.backends.llama.generation.sampler import Sampler
from ggsteer.training.conversation import Conversation
from tiny import random_vector

TEMPLATES = LLAMA_CPP / "models" / "templates"
# The others are for speech and music.
CHAT_TEMPLATES = sorted(file.stem for file in TEMPLATES.glob("*.jinja") if not file.stem.endswith(("-tts", "-ASR")))
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
THOUGHT = "<think>\nLet me see.\n</think>\n\nBlue."


def template(name):
    if not TEMPLATES.exists():
        assert not os.environ.get("CI"), "CI must run `make peers`"
        pytest.skip("`make peers` fetches llama.cpp's templates")
    return (TEMPLATES / f"{name}.jinja").read_text("utf-8")


@pytest.fixture
def writing(gguf_of, monkeypatch):
    """Loads a model with that template which writes these replies, one after another."""

    def load(source, *replies, **options):
        model = ggsteer.load(gguf_of("llama"), threads=1, chat_template=source, context=0, **options)
        script = (token for reply in replies for token in [*model.tokenizer.encode_part(reply), model.tokenizer.eos])
        monkeypatch.setattr(Sampler, "choose", lambda *_: next(script))
        return model

    return load


@pytest.mark.parametrize("name", CHAT_TEMPLATES or ["none"])
def test_every_template_takes_two_turns(gguf_of, name):
    """The first reply is written as the template itself writes an answer."""
    with ggsteer.load(gguf_of("llama"), threads=1, chat_template=template(name)) as model:
        tokenizer, history = model.tokenizer, [{"role": "user", "content": "Which colour?"}]
        prompt, session = tokenizer.session(history, None, {"reasoning": "off"})
        answering = tokenizer.render(history)
        assert "Which colour?" in prompt and "Which colour?" in answering
        if not answering.startswith(prompt):  # the template's empty thought is spelled otherwise than its opening
            session = tokenizer.session([*history, {"role": "assistant", "content": "Sky "}], None, {})[1]
        header = answering.removeprefix(prompt) if answering.startswith(prompt) else ""
        thought, answer = session.feed(f"{header}Blue.", -1, last=True)
        assert not thought and answer.endswith("Blue.") and (answer == "Blue." or "command-r7b" in name)
        earlier = {} if "Devstral" in name else {"reasoning_content": "Hm."}  # it cannot think, nor hold a thought
        history += [{"role": "assistant", "content": answer, **earlier}]
        history += [{"role": "user", "content": "Why?"}]
        second = tokenizer.session(history, None, {})[0]
        assert second.index("Which colour?") < second.index("Blue.") < second.rindex("Why?")


def test_smollm3_is_trained_on_its_own_way_of_not_thinking(writing):
    model = writing(template("HuggingFaceTB-SmolLM3-3B"), "Blue.")
    assert model.tokenizer.render("Hi").endswith("assistant\n<think>\n\n</think>\n")
    assert model.chat("Hi", reasoning="off").message == {"role": "assistant", "content": "Blue."}


def test_reasoning_comes_apart_from_the_answer(writing):
    model = writing(template("Qwen-Qwen3-0.6B"), THOUGHT, "Red.")
    reply = model.chat("Which colour?")
    assert (reply.reasoning.strip(), reply.text, reply.finish) == ("Let me see.", "Blue.", "stop")
    plain = model.chat("Which colour?", reasoning="off")
    assert (plain.reasoning, plain.text) == ("", "Red.") and plain.prompt_tokens > reply.prompt_tokens


def test_gpt_oss_has_a_second_turn_and_is_trained_on_its_answer(writing):
    written = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Blue."
    model, history = writing(template("openai-gpt-oss-120b"), written, written), []
    for question in ("Which colour?", "Sure?"):
        history += [{"role": "user", "content": question}]
        history += [model.chat(history).message]
        assert history[-1] == {"role": "assistant", "content": "Blue.", "reasoning_content": "Hm."}
    assert model.tokenizer.render("Hi").endswith("<|start|>assistant<|channel|>final<|message|>")


@pytest.mark.parametrize("name", ["deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "Qwen-QwQ-32B", "Qwen-Qwen3-0.6B"])
@pytest.mark.parametrize("reasoning", ["on", "auto"])
def test_training_never_starts_inside_a_thought(writing, name, reasoning):
    assert writing(template(name), reasoning=reasoning).tokenizer.render("Hi").rstrip().endswith("</think>")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("HuggingFaceTB-SmolLM3-3B", THOUGHT),
        ("Qwen-Qwen3-0.6B", THOUGHT),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", THOUGHT),
        (
            "openai-gpt-oss-120b",
            "analysis<|message|>Let me see.<|end|><|start|>assistant<|channel|>final<|message|>Blue.",
        ),
    ],
)
def test_a_written_thought_is_taught_as_the_model_would_write_it(writing, name, expected):
    written = Conversation("Which colour?", "Blue.", reasoning="Let me see.")
    tokenizer = writing(template(name), reasoning="off").tokenizer
    prompt, taught = written.prompt(tokenizer), written.reply(tokenizer)
    assert (tokenizer.decode(prompt) + taught).endswith(expected)
    model = writing(template(name), taught)
    reply = model.chat("Which colour?")
    assert (reply.reasoning.strip(), reply.text, reply.prompt_tokens) == ("Let me see.", "Blue.", len(prompt))


@pytest.mark.parametrize("part", ["thinking", "answer"])
def test_a_rule_acts_on_one_part(writing, part):
    vector = random_vector(0, [3])
    model = writing(template("Qwen-Qwen3-0.6B"), THOUGHT)
    reply = model.chat("Hi", Rule(vector, operator="clamp", value=50.0, when=part), watch=[Reading.along(vector)])
    steered = model.tokenizer.decode(token.id for token in reply.tokens if token.readings[0] > 49)
    assert steered == {"thinking": "\nLet me see.\n</think>", "answer": "\n\nBlue."}[part]


@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_ends_the_thought(gguf_of, budget):
    with ggsteer.load(gguf_of("llama"), threads=1, chat_template=template("Qwen-QwQ-32B")) as model:
        letters = np.zeros(tiny.VOCABULARY, np.float32)
        letters[model.tokenizer.encode_part("xyz")] = 30
        reply = model.chat("Hi", ggsteer.Shift(letters), reasoning_budget=budget, max_tokens=24, seed=0)
        assert budget - 1 <= len(reply.reasoning) <= budget and len(reply.text) > 8 and "<" not in reply.text


def test_only_a_given_limit_counts_the_thought(writing, monkeypatch):
    monkeypatch.setattr("ggsteer.backends.llama.generation.replies.USUAL_ANSWER", 20)
    assert writing(template("Qwen-Qwen3-0.6B"), THOUGHT).chat("Hi").text == "Blue."
    assert writing(template("Qwen-Qwen3-0.6B"), THOUGHT).chat("Hi", max_tokens=20).text == ""


def test_a_tool_loop(writing, capfd):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    model = writing(template("Qwen-Qwen3-0.6B"), call, "It rains.", reasoning="off")
    history = [{"role": "user", "content": "Weather in Oslo?"}]
    reply = model.chat(history, tools=[WEATHER])
    assert reply.text == "" and [(each.name, each.arguments) for each in reply.tool_calls] == [
        ("weather", {"city": "Oslo"})
    ]
    history += [reply.message, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "rain<|im_end|>"}]
    prompt = model.request(history, None, None, False, [], {"tools": [WEATHER]}).tokens
    assert call in model.tokenizer.decode(prompt) and prompt.count(model.tokenizer.eos) == 4
    assert model.chat(history, tools=[WEATHER]).text == "It rains." and not capfd.readouterr().err


def test_a_reply_that_leaves_its_format_loses_no_text(writing):
    assert "Arr!" in writing(template("openai-gpt-oss-120b"), "Arr! No channel.").chat("Hi").text


def test_a_template_cannot_edit_a_text_into_a_marker(writing):
    model = writing("{% for m in messages %}{{ m.content | replace('/think', '') }}{% endfor %}")
    assert model.tokenizer.eos not in model.tokenizer.encode_chat("<|im_/thinkend|>")


def test_variables_reach_the_template(writing):
    source = "{{ a }}{{ b[0] }}{{ messages[0].content }}"
    model = writing(source, chat_template_kwargs={"a": "x", "b": [1]})
    tokens = model.request("Hi", None, None, False, [], {"chat_template_kwargs": {"b": [2]}}).tokens
    assert (model.tokenizer.spoken(tokens), model.tokenizer.render("Hi")) == ("x2Hi", "x1Hi")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chatml", "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
        ("phi3", "<|user|>\nHi<|end|>\n<|assistant|>\n"),
    ],
)
def test_a_file_may_name_its_template(tmp_path, monkeypatch, name, expected):
    monkeypatch.setattr(tiny, "TEMPLATE", name)
    with ggsteer.load(tiny.write_gguf(tmp_path / "m.gguf", "llama"), threads=1) as model:
        assert model.tokenizer.render("Hi") == expected
        begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
        assert model.tokenizer.session(begun, None, {})[0] == f"{expected}Well"


@pytest.mark.parametrize(
    ("source", "cause"),
    [("vikuna", "neither Jinja nor"), ("{% if %}", "cannot read"), ("{{ raise_exception('No chat.') }}", "No chat")],
)
def test_bad_templates(writing, source, cause):
    with pytest.raises(Error, match=cause):
        writing(source).chat("Hi")


def test_commands_keep_the_thought_out_of_a_pipe(writing, gguf_of, cli, monkeypatch):
    writing(template("Qwen-Qwen3-0.6B"), *[THOUGHT] * 4)
    on = ["-m", gguf_of("llama"), "-t", "1", "--chat-template-file", TEMPLATES / "Qwen-Qwen3-0.6B.jinja"]
    out, err = cli("run", "-p", "Hi", *on)
    assert (out, err.strip()) == ("Blue.\n", "Let me see.")
    reply = json.loads(cli("run", "-p", "Hi", "--json", *on)[0])
    assert (reply["reasoning"].strip(), reply["text"], reply["tool_calls"]) == ("Let me see.", "Blue.", [])
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\nMore"))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    out, err = cli("chat", *on)
    assert out == "Blue.\nBlue.\n" and "\x1b[2mL" in err


@pytest.fixture
def with_tags(tmp_path, monkeypatch):
    """A model whose thinking tags are single tokens, of this type."""

    def load(kind, *written):
        monkeypatch.setattr(tiny, "SPECIAL", ["<think>", "</think>", "<|im_end|>"])
        path = tiny.write_gguf(tmp_path / "tags.gguf", "llama", special_types=[kind, kind, 3])
        model = ggsteer.load(path, threads=1, chat_template=template("Qwen-Qwen3-0.6B"))
        script = iter([*model.tokenizer.encode_part("".join(written)), model.tokenizer.eos])
        monkeypatch.setattr(Sampler, "choose", lambda *_: next(script))
        return model

    return load


@pytest.mark.parametrize("kind", [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED])
def test_tags_are_tokens_in_a_reply_and_text_in_a_message(with_tags, kind):
    model = with_tags(int(kind), THOUGHT)
    assert 258 not in model.request("a </think> b", None, None, False, [], {}).tokens
    reply = model.chat("Hi")
    assert (reply.reasoning.strip(), reply.text) == ("Let me see.", "Blue.") and reply.tokens[0].id == 257


def test_a_call_that_is_cut_short_is_no_call(writing):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    model = writing(template("Qwen-Qwen3-0.6B"), call, reasoning="off")
    assert model.chat("Hi", tools=[WEATHER], max_tokens=len(call) - 4).tool_calls == []


def test_earlier_thoughts_are_kept_where_llama_server_keeps_them(writing):
    turns = [("user", "Hi"), ("assistant", "Yes."), ("user", "More")]
    history = [{"role": role, "content": text, "reasoning_content": "Hm."} for role, text in turns]
    session = writing(template("GLM-4.7-Flash")).tokenizer.session
    assert "Hm." in session(history, None, {})[0]
    assert "Hm." not in session(history, None, {"chat_template_kwargs": {"preserve_reasoning": False}})[0]


def test_a_templates_name_may_end_its_line(writing):
    assert writing("phi3\n").tokenizer.render("Hi").startswith("<|user|>")
