"""The OpenAI-compatible server and the batch runner. Nothing here is a public Python API."""
