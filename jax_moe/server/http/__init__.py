"""The HTTP side of every route: API keys, CORS, and reading and writing bodies."""
