# A CPU-only server. docs/server.md shows how to run it under a memory limit.
FROM rust:1-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv
COPY . /source
RUN python3 -m venv /build && /build/bin/pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim-bookworm
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl
RUN useradd --create-home snugllm && install -d -o snugllm /models
USER snugllm
ENV HF_HOME=/models
VOLUME /models
EXPOSE 8000
ENTRYPOINT ["snugllm", "serve", "--host", "0.0.0.0"]
