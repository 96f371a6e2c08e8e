"""OpenAI's /v1/completions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from ...core.replies import Token
from .answer import CallPiece, Json, text_of
from .choices import Choices, finish_reason
from .raw import Raw


class Completion(Raw):
    echo: bool = False

    def own_options(self) -> dict[str, Any]:
        return super().own_options() | {"prompt_logprobs": self.echo and self.logprobs is not None}


class CompletionAnswer(Choices[Completion]):
    id_prefix = "cmpl-"
    kinds = "text_completion", "text_completion"

    @cached_property
    def _characters_sent(self) -> Counter[int]:
        return Counter()

    def whole(self) -> Json:
        return self.listing(
            [
                {"index": index, "finish_reason": finish_reason(job), **self._choice(index, job.written)}
                for index, job in enumerate(self.jobs)
            ]
        )

    def progressing(self, index: int) -> Iterator[Json]:
        yield self.chunk(index, text="")

    def writing(self, index: int, tokens: Sequence[Token], calls: Sequence[CallPiece]) -> Iterator[Json]:
        yield self.chunk(index, **self._choice(index, tokens))

    def ending(self, index: int) -> Iterator[Json]:
        if self.body.echo and index not in self._characters_sent:
            yield from self.writing(index, [], [])
        yield self.last_chunk(index, text="")

    def _choice(self, index: int, written: Sequence[Token]) -> Json:
        tokens = [*self._prompt(index), *written] if self.body.echo and index not in self._characters_sent else written
        lengths = (len(token.text) for token in tokens)
        *offsets, self._characters_sent[index] = accumulate(lengths, initial=self._characters_sent[index])
        logprobs = None if self.body.logprobs is None else self._logprobs(tokens) | {"text_offset": offsets}
        return {"text": text_of(tokens), "logprobs": logprobs} | self.readings(self.jobs[index], written)

    def _prompt(self, index: int) -> list[Token]:
        """Without a BOS that the server added. Nothing comes before the first token, so it has no log-probability."""
        job, tokenizer = self.jobs[index], self.service.model.tokenizer
        ids, scored = job.tokens[: job.prompt_length], job.reply().prompt_logprobs
        tokens = [Token(ids[0], ""), *scored] if scored else [Token(each, "") for each in ids]
        texts = tokenizer.texts(ids)
        if isinstance(given := self.body.prompts(self.service)[index // self.body.n], str):
            if ids[0] == tokenizer.bos and not given.startswith(texts[0]):
                tokens, texts = tokens[1:], texts[1:]
            if "".join(texts) == f" {given}":  # SentencePiece's
                texts[0] = texts[0][1:]
        return [replace(token, text=text) for token, text in zip(tokens, texts, strict=True)]

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        entries = [(self.rated(token), token.logprob is not None) for token in tokens]
        tops = [entry.get("top_logprobs") or entry.get("top_probs", []) for entry, _ in entries]
        by_token = [{rival["token"]: rival["logprob"] for rival in reversed(top)} for top in tops]
        return {
            "tokens": [entry["token"] for entry, _ in entries],
            "token_logprobs": [entry["logprob"] if is_rated else None for entry, is_rated in entries],
            "top_logprobs": [top if is_rated else None for top, (_, is_rated) in zip(by_token, entries, strict=True)],
        }
