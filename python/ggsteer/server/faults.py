"""Refusals, in OpenAI's shape."""

from typing import Any

from fastapi.responses import JSONResponse

from ..core.errors import Error


class Refusal(Error):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def described(fault: Exception) -> dict[str, Any]:
    refusal = fault if isinstance(fault, Refusal) else Refusal(400, str(fault))
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(refusal.status, "invalid_request_error")
    message = str(fault).encode(errors="replace").decode()[:2000]
    return {"error": {"message": message, "type": kind, "param": refusal.param, "code": refusal.code}}


def refused(fault: Exception) -> JSONResponse:
    status = fault.status if isinstance(fault, Refusal) else 400
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return JSONResponse(described(fault), status, headers)
