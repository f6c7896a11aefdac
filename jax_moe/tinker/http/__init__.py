"""The HTTP server, which runs on the event loop and hands all slow work to the worker."""
