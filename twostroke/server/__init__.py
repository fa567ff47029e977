"""OpenAI's API over HTTP, as a thin layer over the Python API."""
