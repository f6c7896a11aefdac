"""`/v1/responses`: `request` reads what is asked, `items` writes the output, and `endpoint` joins and stores them."""

from jax_moe.server.endpoints.responses.endpoint import Responses

__all__ = ["Responses"]
