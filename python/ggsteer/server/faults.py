"""Refusals, in a shape that OpenAI's, Anthropic's and llama.cpp's clients all read."""

from typing import Any

from fastapi.responses import JSONResponse

from ..core.errors import Error, TooLong

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class Refusal(Error):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def described(fault: Exception) -> dict[str, Any]:
    refusal = fault if isinstance(fault, Refusal) else Refusal(400, str(fault))
    message, kind = str(fault).encode(errors="replace").decode()[:2000], _TYPES.get(refusal.status)
    error = {"message": message, "type": kind or "invalid_request_error", "param": refusal.param, "code": refusal.code}
    if isinstance(fault, TooLong):  # agents look for these words and names, and then shorten their history
        error["message"] = f"The request exceeds the available context size. {message}"
        error |= {"type": "exceed_context_size_error", "code": "context_length_exceeded"}
        return {"type": "error", "error": error | {"n_prompt_tokens": fault.tokens, "n_ctx": fault.context}}
    return {"type": "error", "error": error}


def refused(fault: Exception) -> JSONResponse:
    status = fault.status if isinstance(fault, Refusal) else 400
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return JSONResponse(described(fault), status, headers)
