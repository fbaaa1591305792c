"""The child process of the tests that measure memory."""

from benches.memory_workloads import serve_job, start


def embed(engine_args):
    with start(engine_args) as llm:
        longest = [5] * llm.memory_plan.max_model_len
        llm.embed([longest, longest, *["a b"] * 300], use_tqdm=False)
        return {"planned_bytes": llm.memory_plan.peak_bytes}


if __name__ == "__main__":
    serve_job({"embed": embed})
