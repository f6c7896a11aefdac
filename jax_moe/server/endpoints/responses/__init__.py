"""OpenAI's `/v1/responses`: `request` reads the request, and `endpoint` writes the reply."""
