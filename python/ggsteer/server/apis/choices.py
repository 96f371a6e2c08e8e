"""What OpenAI's two older APIs share: an answer that lists choices."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from ...backends.llama.generation.replies import Generation
from ..metrics import timings
from .answer import Answer, Json, build_info, new_id
from .generating import Generating
from .native import summary


class Choices[Asked: Generating](Answer[Asked]):
    last_line = "data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # of a whole answer, and of a chunk

    @cached_property
    def _head(self) -> Json:
        head = {"id": new_id(self.id_prefix), "object": self.kinds[self.body.stream], "created": self.created}
        return head | {"model": self.model_name, "system_fingerprint": build_info()}

    def chunk(self, index: int, **choice: object) -> Json:
        return self._head | {"choices": [{"index": index, "finish_reason": None, "logprobs": None, **choice}]}

    def last_chunk(self, index: int, **choice: object) -> Json:
        job = self.jobs[index]
        return self.chunk(index, finish_reason=finish_reason(job), **choice, **self.readings(job, [])) | self._extras(
            job
        )

    def listing(self, choices: list[Json]) -> Json:
        prompt, cached, written = self.usage()
        usage = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        details = {"prompt_tokens_details": {"cached_tokens": cached}}
        return self._head | {"choices": choices, "usage": usage | details} | self._extras(self.jobs[0])

    def closing(self) -> Iterator[Json]:
        if self.body.stream_options.include_usage:
            yield self.listing([])

    def _extras(self, job: Generation) -> Json:
        is_verbose = self.service.settings.verbose if self.body.verbose is None else self.body.verbose
        return {"timings": timings(job)} | ({"__verbose": summary(self, job)} if is_verbose else {})


def finish_reason(job: Generation) -> str:
    return "tool_calls" if job.reply().tool_calls else "content_filter" if job.finish == "alarm" else job.finish
