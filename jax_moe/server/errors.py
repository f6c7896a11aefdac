"""Errors in the forms of OpenAI's API and of Anthropic's."""

from collections.abc import Iterator
from contextlib import contextmanager

from jax_moe.text.prompts import PromptTooLongError
from jax_moe.text.records import FieldError
from jax_moe.textfile import JsonObject

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.body: JsonObject = {"error": {"message": message, "type": _type_of(status), "param": param, "code": code}}

    @property
    def anthropic_body(self) -> JsonObject:
        error: JsonObject = {"type": _ANTHROPIC_TYPES.get(self.status, "invalid_request_error"), "message": str(self)}
        if code := self.body["error"]["code"]:
            error["details"] = {"error_code": code}
        return {"type": "error", "error": error}


def _type_of(status: int) -> str:
    if status >= 500:
        return "server_error"
    if status == 429:
        return "rate_limit_error"
    return "invalid_request_error"


@contextmanager
def as_bad_request() -> Iterator[None]:
    """Turn a `ValueError` inside the block into a 400."""
    try:
        yield
    except PromptTooLongError as error:
        raise ApiError(str(error), code="context_length_exceeded") from None
    except FieldError as error:
        raise ApiError(str(error), param=error.field) from None
    except ValueError as error:
        raise ApiError(str(error)) from None
