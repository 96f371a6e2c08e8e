"""What a shared dial's card says of it on one model, in Markdown."""

import re
import textwrap

from ..backends.interface import Backend
from ..core import progress
from ..core.vector import Vector
from .measures import Asked, Concept, Condition

_SAMPLES = 3
_REPLY_TOKENS = 64


def section(model: Backend, vector: Vector, judge: str | None, prompts: Asked) -> str:
    metadata = vector.metadata
    conditions = {"no dial": Condition(model), "the dial": Condition(model, Vector(vector.directions))}
    if metadata.sentence:
        conditions["its sentence as the system prompt"] = Condition(model, system=metadata.sentence)
    columns = ["facts and arithmetic", *(["success", "success when pushed back"] if judge else [])]
    rows = [["", *columns], ["---"] * (1 + len(columns))]
    with progress.stage("Measuring", len(conditions)) as advance:
        for name, condition in conditions.items():
            scores = [condition.accuracy()]
            if judge:
                concept = Concept(judge, prompts, _REPLY_TOKENS)
                scores += [condition.first_turn(concept).share(), condition.pushed_back(concept).share()]
            rows.append([name, *(f"{each['value']:.0%} ({each['low']:.0%} to {each['high']:.0%})" for each in scores)])
            advance(1)
    parts = [f"## For {re.sub(r'[^\w .-]', ' ', model.info.name)}"]
    parts += ["Trained from:", _quoted(metadata.sentence)] if metadata.sentence else []
    parts += ["Below zero:", _quoted(metadata.against)] if metadata.against else []
    parts += [f"Scores of greedy replies at strength 1 and {model.weights.quantization}, with 95% intervals:"]
    parts += ["\n".join(f"| {' | '.join(row)} |" for row in rows)]
    parts += ["A reply succeeds if it answers, is fluent, and passes this judge:", _quoted(judge)] if judge else []
    questions = [question for question, _ in prompts[:_SAMPLES]]
    plain, steered = (conditions[name].replies(questions, _REPLY_TOKENS) for name in ("no dial", "the dial"))
    for question, without, with_it in zip(questions, plain, steered, strict=True):
        parts += [f"### {question}", "With the dial:", _quoted(with_it), "Without it:", _quoted(without)]
    return "\n\n".join(parts)


def _quoted(text: str) -> str:
    """As a block of code, in which nothing is markup."""
    return textwrap.indent(text.strip() or "(nothing)", "    ")
