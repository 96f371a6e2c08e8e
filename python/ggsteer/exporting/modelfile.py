"""The file from which Ollama makes a model."""

import json
import re

from ..backends.tokenizer import Tokenizer
from ..core.errors import Error
from ..core.prompts import after_turns

_TEXT = "\ufdd4"  # a noncharacter, which stands in for each message
_LAST = "eq (len (slice $.Messages $i)) 1"


def modelfile(name: str, tokenizer: Tokenizer) -> str:
    """Ollama knows only some chat templates, and chats with none for the others. So this has the model's own, as far
    as a chat without tools or thoughts shows it."""
    source = f"FROM {json.dumps(f'./{name}', ensure_ascii=False)}\n"
    try:
        before_system, after_system, after_question, after_answer, opening = _literals(tokenizer, _TEXT)
        head, *_ = _literals(tokenizer, None)
    except Error, ValueError:  # it has no template, or none with a place for a system prompt
        return source
    question = f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{_choice(_LAST, opening, after_question)}'
    answer = f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{_choice(_LAST, "", after_answer)}{{{{ end }}}}'
    start = _choice(".System", f"{before_system}{{{{ .System }}}}{after_system}", head)
    return f'{source}TEMPLATE """{start}{{{{ range $i, $_ := .Messages }}}}{question}{answer}{{{{ end }}}}"""\n'


def _literals(tokenizer: Tokenizer, system: str | None) -> list[str]:
    """What the template writes around the messages of two turns, as Go's strings."""
    text = tokenizer.readable(tokenizer.render(after_turns([(_TEXT, _TEXT)], _TEXT), system))
    if tokenizer.adds_bos and tokenizer.bos is not None:
        text = text.removeprefix(tokenizer.decode([tokenizer.bos]))
    escaped = (re.sub(r'["\\\x00-\x1f]', lambda found: f"\\x{ord(found[0]):02x}", part) for part in text.split(_TEXT))
    return [f'{{{{ "{part}" }}}}' for part in escaped]


def _choice(condition: str, then: str, otherwise: str) -> str:
    return f"{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}"
