"""The commands, as a user types them."""

import io
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from threading import Timer

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.document import Document
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

import ggsteer
from ggsteer.cli import chat_input, main, output
from ggsteer.core import progress
from ggsteer.store import user_dials
from tiny import random_vector

VECTOR = random_vector(1)


@pytest.fixture
def vector(tmp_path):
    path = tmp_path / "C:\\my 2 vectors, v1:2.gguf"
    VECTOR.save(path)
    return path


@pytest.fixture
def greedy(model):
    return ["-m", model.weights.path, "--temp", "0", "-n", "6", "-t", "1"]


def answer(model, prompt, steer=None, **options):
    return model.chat(prompt, steer, temperature=0, max_tokens=6, **options).text


def test_run_prints_the_reply_alone(cli, model, greedy, vector, monkeypatch, tmp_path):
    expected = answer(model, "Hi", -0.5 * VECTOR, system="Be brief") + "\n"
    command = ["run", *greedy, "--steer", f"{vector}:-0.5", "-sys", "Be brief"]
    assert cli(*command, "-p", "Hi") == (expected, "")
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    assert cli(*command) == (expected, "")
    (tmp_path / "prompt.txt").write_bytes("Hi\r\n".encode("utf-8-sig"))
    assert cli(*command, "-f", tmp_path / "prompt.txt") == (expected, "")


def test_run_watches(cli, model, greedy, vector):
    reply = json.loads(cli("run", *greedy, "-p", "Hi", "--json", "--watch", f"{vector}@2")[0])
    expected = model.chat("Hi", temperature=0, max_tokens=6, watch=[ggsteer.Reading.along(VECTOR, 2)])
    assert [token["readings"] for token in reply["tokens"]] == [
        pytest.approx(token.readings) for token in expected.tokens
    ]


def test_sweep(cli, model, greedy, vector):
    rows = json.loads(cli("sweep", *greedy, "-p", "Hi", "--steer", f"{vector}:2", "--strengths", "-1,0,1", "--json")[0])
    assert rows == [{"strength": s, "text": answer(model, "Hi", 2 * s * VECTOR)} for s in (-1, 0, 1)]


def test_a_sweep_keeps_to_the_fluent_range(cli, greedy, vector):
    VECTOR.described(lowest=-0.5, highest=1.2).save(vector)
    out, notes = cli("sweep", *greedy, "-p", "Hi", "--steer", vector, "--json")
    assert [row["strength"] for row in json.loads(out)] == [-0.5, 0, 0.5, 1] and not notes


def test_chat(cli, model, greedy, vector, monkeypatch):
    lines = [
        "Hi",
        f'/steer "{vector}" 2',
        "/steer",
        "/regen",
        "More",
        "/steer off",
        "/clear",
        "Hi",
        "/bye",
        "unread",
    ]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    out, _ = cli("chat", *greedy)
    plain, steered = answer(model, "Hi"), answer(model, "Hi", 2 * VECTOR)
    history = [
        {"role": role, "content": text} for role, text in [("user", "Hi"), ("assistant", steered), ("user", "More")]
    ]
    assert out == "\n".join([plain, steered, answer(model, history, 2 * VECTOR), plain, ""])
    monkeypatch.setattr(sys, "stdin", io.StringIO("/steer ~nothing.gguf\nHi"))
    assert "nothing.gguf does not exist" in cli("chat", *greedy, fails=True)


def test_chat_is_saved_loaded_and_undone(cli, model, greedy, vector, monkeypatch, tmp_path):
    def chat(*lines, fails=False):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        return cli("chat", *greedy, fails=fails)

    file = tmp_path / "my chat.json"
    chat("/system Be brief.", f'/steer "{vector}"', "Hi", "Wrong", "/undo", "/steer off", f"/save {file}", "/save")
    saved = json.loads(file.read_text("utf-8"))
    system, hi, reply = saved["messages"]
    assert (system["content"], hi["content"], reply["steer"], saved["steer"]) == ("Be brief.", "Hi", [str(vector)], [])
    history = [system, hi, reply | {"steer": VECTOR}, {"role": "user", "content": "More"}]
    assert chat(f"/load {file}", "More")[0] == answer(model, history) + "\n"
    assert "would be lost" in chat(f"/save {file}", fails=True)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"Hi\n/load {file}"))
    assert main(["chat", *map(str, greedy)]) == 1
    file.write_text(json.dumps([hi, reply | {"steer": ["gone"]}]), "utf-8-sig")
    assert "Going on without gone" in chat(f"/load {file}", "/regen")[1]
    for content in [
        "{",
        '{"steer": false, "messages": []}',
        '{"messages": 3}',
        '[{"role": "user"}]',
        '[{"role": "user", "content": "", "steer": 1}]',
    ]:
        file.write_text(content)
        assert "not a saved conversation" in chat(f"/load {file}", fails=True)


def test_chat_trains_a_dial_and_turns_it_on(cli, model, greedy, monkeypatch, tmp_path):
    monkeypatch.setenv("GGSTEER_DATA", str(tmp_path))
    monkeypatch.setattr("ggsteer.cli.chat.train", lambda model, recipe: ggsteer.train(model, recipe, effort=0.1))
    monkeypatch.setattr(sys, "stdin", io.StringIO("/dial Be bold.\nHi"))
    out, err = cli("chat", *greedy)
    assert "Steering: be-bold." in err and out == answer(model, "Hi", "be-bold") + "\n" != answer(model, "Hi") + "\n"


def test_typing_has_history_and_completion(monkeypatch, tmp_path):
    def typed(keys):
        with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
            Timer(0.5, keyboard.send_text, [keys]).start()  # the history loads in the background
            return next(chat_input.typed_lines(completer))

    monkeypatch.setenv("GGSTEER_DATA", str(tmp_path))
    completer = chat_input.Completing(["/steer", "/save"], lambda: ["pirate", "poet"])
    assert [typed(keys) for keys in ("Hello\r", " private\r", "\x1b[A\r")] == ["Hello", " private", "Hello"]
    assert (tmp_path / "chat-history").stat().st_mode & 0o077 == 0
    for text, offered in [("/s", ["/steer", "/save"]), ("/steer poet:2 Pir", ["pirate"]), ("say /s", [])]:
        assert [each.text for each in completer.get_completions(Document(text), None)] == offered


def test_chat_outlives_its_context(cli, greedy, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(["a" * 40] * 12 + ["still here"])))
    assert "forgets the oldest" in cli("chat", *greedy, "-c", "256")[1]


def test_info(cli, tmp_path):
    VECTOR.described(sentence="Be bold.", lowest=-1.0, highest=1.5).save(tmp_path / "v.gguf")
    assert json.loads(cli("info", tmp_path / "v.gguf", "--json")[0])["layers"] == [1, 2, 3, 4, 5]
    assert all(fact in cli("info", tmp_path / "v.gguf")[0] for fact in ("1-5", "Be bold.", "-1 to 1.5"))
    assert "Talk like a pirate." in cli("info", "Pirate")[0] and "AUROC" in cli("info", "anger")[0]


def test_bad_input_gives_one_line(cli, model, vector, tmp_path):
    whole = model.weights.path
    (tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:-5000])
    (tmp_path / "text.gguf").write_text("hello")
    random_vector(0, width=8).save(tmp_path / "narrow.gguf")
    run = ["run", "-p", "Hi", "-m"]
    for arguments, cause in [
        ([*run, tmp_path / "missing.gguf"], "does not exist"),
        ([*run, tmp_path / "cut.gguf"], "corrupted or incomplete"),
        ([*run, tmp_path / "text.gguf"], "not a GGUF"),
        ([*run, vector], "a control vector, not a model"),
        ([*run, whole, "--steer", whole], "a model, not a control vector"),
        ([*run, whole, "--steer", tmp_path / "narrow.gguf"], "8 wide"),
        ([*run, whole, "--steer", f"{vector}:nan"], "finite"),
        ([*run, whole, "--steer", "pirat"], "pirate"),
        ([*run, whole, "--steer", "pirate=0.8"], "pirate:0.8"),
        ([*run, whole, "--steer", "Talk like a poet."], "ggsteer train"),
        ([*run, whole, "--no-such-option"], "ggsteer run --help"),
        ([*run, "someone/model"], "-hf"),
        (["train", vector, "-o", tmp_path / "v.gguf"], "not a sentence"),
        (["train", "Be bold.", "-m", "missing.gguf", "-o", tmp_path / "v.pt"], "saved as .gguf"),
        (["probe", "train", "Be bold.", "-m", whole, "-o", vector], "The vector in"),
        ([*run, whole, "--temp", "hot"], "--temp"),
        ([*run, whole, "-c", "-5"], "context"),
        (["train", "Be bold.", "-m", whole, "-o", tmp_path / "no" / "v.gguf"], "does not exist"),
        (["train", "Be bold.", "-m", whole, "-o", whole], "also an input"),
        (["train", "Be bold.", "-m", f"{whole}:Q8_0", "-o", whole], "would be lost"),
        (["train", " ", "-m", whole, "-o", vector], "sentence"),
        (["train", "Be bold.", "--method", "pca", "-m", whole, "-o", vector], "needs a data set"),
    ]:
        assert cause in cli(*arguments, fails=True)
    assert ggsteer.Vector.load(vector).digest == VECTOR.digest


def test_a_bar_shows_during_a_long_step(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.stage("Fitting", 2):
        assert any(time.sleep(0.1) or "Fitting" in capsys.readouterr().err for _ in range(100))


def test_text_cannot_drive_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    output.show("a\x1b]0;title\x07\r\x9b\tb\n")
    assert capsys.readouterr().out == "a\\x1b]0;title\\x07\\r\\x9b\tb\n\n"


def test_ctrl_c_leaves_quietly(gguf_of):
    command = [sys.executable, "-m", "ggsteer", "chat", "-m", gguf_of("llama"), "-n", "1", "-t", "1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(b"/help\n")
        process.stdin.flush()
        process.stderr.readline()
        for _ in range(50):  # the first may land in a turn, which it only stops
            process.send_signal(signal.SIGINT)
            try:
                process.wait(2)
                break
            except subprocess.TimeoutExpired:
                continue
        assert process.returncode == 130 and b"Traceback" not in process.stderr.read()


@pytest.mark.parametrize("delay", [0.05, 1.5, 3])
def test_ctrl_c_ends_a_training_and_spares_the_old_file(gguf_of, tmp_path, delay):
    VECTOR.save(tmp_path / "v.gguf")
    options = ["Be bold.", "--effort", "3", "-m", gguf_of("llama"), "-t", "1", "-o", tmp_path / "v.gguf"]
    with subprocess.Popen([sys.executable, "-m", "ggsteer", "train", *options], stderr=subprocess.PIPE) as process:
        assert b"will take" in process.stderr.readline()
        time.sleep(delay)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130 and not process.stderr.read().strip()
    assert [file.name for file in tmp_path.iterdir()] == ["v.gguf"]
    assert ggsteer.Vector.load(tmp_path / "v.gguf").digest == VECTOR.digest


def test_train_names_its_file_and_replaces_none(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        cli(
            "train", "../Talk: like a PIRATE.", "--effort", "0.1", "--no-calibrate", "-m", model.weights.path, "-t", "1"
        )
    assert sorted(file.name for file in tmp_path.iterdir()) == ["talk-like-a-pirate-2.gguf", "talk-like-a-pirate.gguf"]


@pytest.mark.parametrize(
    ("kind", "failing"),
    [
        ("llama", []),
        ("experts", []),
        ("gemma3n", []),
        ("plamo2", ["steer", "steer in stock llama.cpp", "read", "bake", "train", "lorra"]),
    ],
)
def test_check_says_what_works(cli, gguf_of, kind, failing):
    features = json.loads(cli("check", "-m", gguf_of(kind), "-t", "1", "--json")[0])["features"]
    assert [each["feature"] for each in features if not each["works"]] == failing
    if kind == "llama":
        assert re.search(r"train +yes +a sentence takes about .* GiB", cli("check", "-m", gguf_of(kind), "-t", "1")[0])


def test_check_compares_a_device_with_the_cpu(cli, gguf_of, worker):
    report = json.loads(cli("check", "-m", gguf_of("llama"), "-t", "1", "--rpc", worker, "--json")[0])
    errors = {each["feature"]: each["figures"]["error"] for each in report["features"][-3:]}
    assert list(errors) == [f"{name} as on the CPU" for name in ("steer", "read", "train")]
    assert max(errors.values()) < 0.02 and worker in report["system"]["devices"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [(["-p", "Shorten:"], "Shorten:\n\nA tale."), ([], "A tale."), (["-f", "/dev/stdin"], "A tale.")],
)
def test_piped_text_reaches_the_model(model, greedy, given, expected):
    command = [sys.executable, "-m", "ggsteer", "run", "--json", *given, *greedy]
    reply = json.loads(subprocess.run(command, input="A tale.\n".encode("utf-8-sig"), capture_output=True).stdout)
    assert reply["prompt_tokens"] == len(model.tokenizer.encode_chat(expected))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ggsteer che", ["check"]),
        ("ggsteer run --steer pi", ["pig-latin", "pirate", "pixie"]),
        ("ggsteer chat --watch ang", ["anger"]),
    ],
)
def test_bash_completes(cli, tmp_path, monkeypatch, typed, offered):
    monkeypatch.setenv("GGSTEER_DATA", str(tmp_path))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    user_dials.save(VECTOR, "pixie")
    script = (
        cli("completion", "bash")[0]
        + f"""
        COMP_LINE='{typed}' COMP_POINT={len(typed)}
        $(complete -p ggsteer | grep -o '_python[a-z_]*') ggsteer
        echo ${{COMPREPLY[@]}}"""
    )
    assert (
        sorted(subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout.split())
        == offered
    )


def test_help_imports_nothing_heavy():
    heavy = "{'torch', 'llama_cpp', 'sklearn', 'gguf', 'rich', 'huggingface_hub'}"
    script = (
        "import sys; from ggsteer.cli import COMMANDS, parser; [parser([name]) for name in COMMANDS]; "
        f"sys.exit(str({heavy} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == "set()\n"
