"""llama.cpp's own /completion and /infill."""

from collections.abc import Iterator, Sequence
from typing import Any

import llama_cpp
from pydantic import Field

from ...backends.llama.generation.replies import Generation
from ...core.prompts import Tokens
from ...core.replies import Token
from ...core.sampling import Sampling
from ..bodies import Body, Name
from ..faults import Refusal
from ..metrics import timings
from ..service import Service
from .answer import Answer, CallPiece, Json, text_of
from .raw import Raw


class Native(Raw):
    n_probs: int = Field(default=0, ge=0, le=100)
    return_tokens: bool = False
    response_fields: list[Name] = Field(default=[], max_length=64)

    def own_options(self) -> dict[str, Any]:
        return super().own_options() | {"logprobs": self.n_probs or self.logprobs or None}


class OtherFile(Body):
    inert = ("time",)
    text: str
    filename: Name = "tmp"


class Infill(Native):
    prompt: str = ""  # the start of the missing part
    input_prefix: str
    input_suffix: str
    input_extra: list[OtherFile] = []

    def prompts(self, service: Service) -> Sequence[Tokens]:
        """In the layout of Qwen2.5-Coder's report (arXiv:2409.12186), which llama-server uses for all models."""
        tokenizer = service.model.tokenizer
        prefix, suffix, middle, repository, file = map(tokenizer.infill_tokens, ("pre", "suf", "mid", "rep", "sep"))
        if not (prefix and suffix and middle):
            raise Refusal(400, f"{service.name} has no tokens for filling in the middle.")
        service.check_size(len(self.model_dump_json()))

        def plain(text: str) -> list[int]:
            return tokenizer.encode_part(tokenizer.as_text(text))

        tokens = [*repository, *plain("project\n")] if repository else []
        for other in self.input_extra:
            tokens += [*file, *plain(f"{other.filename}\n" if file else "\n\n"), *plain(other.text)]
        tokens += [*file, *plain("file\n")] if file else []
        tokens += [*prefix, *plain(self.input_prefix), *plain(self.prompt), *suffix, *plain(self.input_suffix), *middle]
        return [tokenizer.with_bos(tokens)]


class NativeAnswer(Answer[Native]):
    def whole(self) -> Json | list[Json]:
        results = [self._result(index, job.reply().tokens) for index, job in enumerate(self.jobs)]
        return results if len(results) > 1 else results[0]

    def progressing(self, index: int) -> Iterator[Json]:
        yield self._part(index, [])

    def writing(self, index: int, tokens: Sequence[Token], calls: Sequence[CallPiece]) -> Iterator[Json]:
        for some in [[token] for token in tokens] if tokens[0].logprob is not None else [list(tokens)]:
            yield self._part(index, some)

    def ending(self, index: int) -> Iterator[Json]:
        yield self._result(index, [])

    def _part(self, index: int, tokens: Sequence[Token]) -> Json:
        job, ids = self.jobs[index], [token.id for token in tokens if self.body.stream or self.body.return_tokens]
        part = {"index": index, "content": text_of(tokens), "tokens": ids, "stop": False} | _counts(job)
        if tokens and tokens[0].logprob is not None:
            part["completion_probabilities"] = list(map(self.rated, tokens))
        return part | self.readings(job, tokens)

    def _result(self, index: int, tokens: Sequence[Token]) -> Json:
        result = self._part(index, tokens) | summary(self, self.jobs[index])
        found = {path: _at(result, path) for path in self.body.response_fields}
        return {path: value for path, value in found.items() if value is not None} if found else result


def _at(value: Any, path: str) -> Any:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _counts(job: Generation) -> Json:
    return {"id_slot": -1, "tokens_predicted": len(job.written), "tokens_evaluated": job.prompt_length}


def summary(answer: Answer[Any], job: Generation) -> Json:
    """How a reply was made, and why it ended."""
    service, model = answer.service, answer.service.model
    biases = answer.body.biases(model) | dict.fromkeys(model.tokenizer.end_tokens if answer.body.ignore_eos else ())
    used = settings(service, answer.body.options(service))
    return _counts(job) | {
        "stop": True,
        "model": answer.model_name,
        "prompt": model.tokenizer.decode(job.tokens[: job.prompt_length]),
        "generation_settings": used | {"logit_bias": [{"token": t, "bias": bias} for t, bias in biases.items()]},
        "has_new_line": "\n" in text_of(job.written),
        "truncated": job.filled_context,
        "stop_type": "word" if job.stop_text else {"stop": "eos", "length": "limit", "alarm": "alarm"}[job.finish],
        "stopping_word": job.stop_text,
        "tokens_cached": len(job.tokens) - 1,
        "timings": timings(job),
    }


def settings(service: Service, options: Sampling) -> Json:
    """Every sampler's value, under llama-server's names."""
    usual = service.model.backend.default_sampling
    values: Json = {name: options.get(name, value) for name, value in usual.items()}
    limit = -1 if options.get("max_tokens") is None else options["max_tokens"]
    return values | {
        "seed": options.get("seed", llama_cpp.LLAMA_DEFAULT_SEED),
        "n_predict": limit,
        "max_tokens": limit,
        "stop": options.get("stop", []),
        "ignore_eos": options.get("ignore_end", False),
        "n_probs": options.get("logprobs", 0),
    }
