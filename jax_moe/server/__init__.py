"""The HTTP server. `app` starts it, `routes` lists its paths, and `engines` connects it to the ranks."""
