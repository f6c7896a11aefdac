"""The OpenAI-compatible server: `app` has the routes, and `worker` runs the engine beside them."""
