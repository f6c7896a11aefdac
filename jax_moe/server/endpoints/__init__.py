"""Each module here reads the requests of one API, and writes its responses."""
