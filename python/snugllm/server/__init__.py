"""The HTTP server. Nothing here is a public Python API."""
