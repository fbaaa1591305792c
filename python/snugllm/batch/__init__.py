"""`snugllm run-batch`: answers a file of requests with the server's routes, and no HTTP."""
