import json

from snugllm.cli import main


def test_bench_reports_each_measure_and_refuses_what_the_context_cannot_hold(tiny, capsys):
    command = ["bench", str(tiny("llama")), "--device=cpu", "--num-threads=1", "--num-iters=1"]
    assert main([*command, "--input-len=20", "--output-len=4", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert all(each > 0 for each in figures.values())
    assert figures["prefill_tokens_per_second"] == 20 / figures["first_token_seconds"]
    assert main([*command, "--input-len=20", "--output-len=4"]) == 0
    assert "the plan expects" in capsys.readouterr().out
    assert main([*command, "--max-model-len=64"]) == 2
    assert "more than the context of 64" in capsys.readouterr().err
