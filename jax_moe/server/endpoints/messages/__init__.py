"""Anthropic's `/v1/messages`: `request` reads the request, and `endpoint` writes the reply."""
