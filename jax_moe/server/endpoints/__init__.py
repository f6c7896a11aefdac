"""One module for each of OpenAI's generation routes."""
