"""Failures, with OpenAI's statuses and bodies."""

import logging
import traceback
from typing import Any

from starlette.responses import JSONResponse

from twostroke.errors import ContextLengthError, RequestError, TwostrokeError

log = logging.getLogger("twostroke.server")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", ", or a bos_token_id to start from": ""}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 413: {"connection": "close"}, 429: {"retry-after": "1"}}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def as_api_error(error: Exception) -> ApiError:
    """Logs what is the server's fault."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        message = str(error)
        for in_python, over_http in _RENAMED.items():
            message = message.replace(in_python, over_http)
        return ApiError(message, code=code)
    if isinstance(error, TwostrokeError):
        log.error("a request failed: %s", error)
        return ApiError(str(error), status=503)
    # Without its message, which could quote a prompt.
    log.error("a request raised %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError("the server failed. Its log says where.", status=500)
