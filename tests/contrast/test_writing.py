"""Reading someone's writing. The exports are written here, in the layouts of the programs that they are named after."""

import json

import pytest

from ggsteer import Error
from ggsteer.contrast.writing import Passage, load_writing

FIRST, SECOND = "Rain again, and the roof is still a sieve.", "I mean to mend it by spring."
ASKED = "How is the house?"


def read(tmp_path, name, content, speaker=None):
    (tmp_path / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return load_writing([tmp_path / name], speaker)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.txt", f"{FIRST}\n\n{SECOND}\n"),
        (
            "WRAPPED.TXT",
            f"\ufeff\r\nRain again, and the roof\r\n  is still a sieve.\r\n \r\n\r\n{SECOND}\r\n\r\n{FIRST}",
        ),
        ("letter", f"{FIRST}\n\n{SECOND}"),
        (
            "notes.md",
            "---\ntitle: My roof\n---\n# Monday\n\nRain *again*, and the [roof](roof.html)\nis still a `sieve`.\n\n"
            f"```sh\nmend roof\n```\n\n![the roof](roof.png)\n\n| a | b |\n| - | - |\n| 1 | 2 |\n\n- {SECOND}\n",
        ),
    ],
)
def test_prose(tmp_path, name, content):
    assert read(tmp_path, name, content) == [Passage(FIRST), Passage(SECOND)]


def test_long_lines_are_paragraphs(tmp_path):
    lines = [" ".join([FIRST] * 4), SECOND]
    assert read(tmp_path, "a.txt", "\n".join(lines)) == list(map(Passage, lines))


def turns(make, me, other):
    return [make(other, ASKED), make(me, FIRST), make(me, SECOND), make(other, "Good luck.")]


CHATGPT = turns(
    lambda r, t: {"author": {"role": r}, "content": {"content_type": "text", "parts": [t]}}, "user", "assistant"
)
WITH_A_MODEL = {
    "openai": [
        {"role": "system", "content": "Be kind."},
        *turns(lambda r, t: {"role": r, "content": t}, "user", "assistant"),
    ],
    "sharegpt": [{"conversations": turns(lambda r, t: {"from": r, "value": t}, "human", "gpt")}],
    "chatgpt": [{"title": "Roof", "mapping": {str(n): {"message": each} for n, each in enumerate([None, *CHATGPT])}}],
    "claude": [{"name": "Roof", "chat_messages": turns(lambda r, t: {"sender": r, "text": t}, "human", "assistant")}],
    "sillytavern": turns(lambda r, t: {"name": r, "is_user": r == "Me", "mes": t}, "Me", "Guide"),
}
AMONG_PEOPLE = {
    "telegram.json": {
        "name": "Home",
        "messages": turns(lambda r, t: {"from": r, "text": [t[:4], {"type": "bold", "text": t[4:]}]}, "Me", "You"),
    },
    "discord.json": {"messages": turns(lambda r, t: {"author": {"id": "1", "name": r}, "content": t}, "Me", "You")},
    "slack.json": turns(lambda r, t: {"user": "U1", "user_profile": {"real_name": r}, "text": t}, "Me", "You"),
    "android.txt": "1/2/26, 9:04 - Messages are encrypted.\n1/2/26, 9:04 - Me: <Media omitted>\n"
    + "".join(turns(lambda r, t: f"1/2/26, 9:05\u202fPM - {r}: {t}\n", "Me", "You")),
    "iphone.txt": "".join(turns(lambda r, t: f"[02.01.26, 21:05:33] {r}: {t}\r\n", "Me", "You")),
}


@pytest.mark.parametrize("program", WITH_A_MODEL)
def test_a_chat_with_a_model_gives_the_users_side(tmp_path, program):
    assert read(tmp_path, "chat.json", WITH_A_MODEL[program]) == [Passage(FIRST, ASKED), Passage(SECOND)]


@pytest.mark.parametrize("name", AMONG_PEOPLE)
def test_a_chat_among_people_needs_its_speaker(tmp_path, name):
    assert read(tmp_path, name, AMONG_PEOPLE[name], " me") == [Passage(FIRST, ASKED), Passage(SECOND)]
    for speaker in (None, "Nobody"):
        with pytest.raises(Error, match=r"--speaker among 'You' \(2\), 'Me' \(2\)"):
            read(tmp_path, name, AMONG_PEOPLE[name], speaker)


def test_a_folder_gives_its_texts_and_nothing_else(tmp_path):
    files = {
        "b/second.md": SECOND,
        "a.txt": FIRST,
        ".git/c.txt": "No.",
        "d.png": "No.",
        "e.json": '{"x": 1}',
        "f.txt": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert load_writing([tmp_path, tmp_path / "a.txt"]) == [Passage(FIRST), Passage(SECOND)]


@pytest.mark.parametrize(
    ("name", "content", "speaker", "cause"),
    [
        ("a.docx", "PK", None, "plain text, Markdown"),
        ("a.json", {"theme": "dark"}, None, "no chat export"),
        ("a.json", "{", None, "not valid JSON"),
        ("a.txt", "R\0a\0i\0n\0", None, "UTF-16"),
        ("a.txt", FIRST, "Me", "only in a chat export"),
    ],
)
def test_bad_writing(tmp_path, name, content, speaker, cause):
    with pytest.raises(Error, match=cause):
        read(tmp_path, name, content, speaker)
