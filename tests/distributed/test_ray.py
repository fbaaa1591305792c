"""Ranks on Ray. Each cluster is started here, on loopback, in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from snugllm.distributed.ray_cluster import PRIVATE_ENVIRONMENT
from tests.distributed.scoring import assert_close, scores_from

ROOT = Path(__file__).parents[2]

TWO_NODES = """
import json, os, sys
import psutil, pytest, ray
from ray.cluster_utils import Cluster
from snugllm.distributed.ray_cluster import private_settings
from snugllm.errors import ConfigError, EngineError
from tests.distributed.scoring import engine, scores

cluster = Cluster()
with private_settings():
    for _ in range(2):
        cluster.add_node(num_cpus=1, num_gpus=0, object_store_memory=80 << 20)
os.environ["RAY_ADDRESS"] = cluster.address
options = {"distributed_executor_backend": "ray", "dtype": "float32"}
try:
    with engine(sys.argv[1], 2, **options) as llm:
        print("result", json.dumps(scores(llm)))
        (group,) = ray.util.placement_group_table().values()
        assert len(set(group["bundles_to_node_id"].values())) == 2
        assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
        psutil.Process(llm._engine._backend.pids[1]).kill()
        with pytest.raises(EngineError, match=r"Rank 1 .pid [0-9]+ on 127.0.0.1. has"):
            scores(llm)
    with pytest.raises(ConfigError, match="no room in 1 s for 3 ranks of 1 CPU"):
        engine(sys.argv[1], 3, distributed_timeout_seconds=1, **options)
finally:
    ray.shutdown()
    cluster.shutdown()
"""

OWN_CLUSTER = """
import json, sys
import psutil, ray
from tests.distributed.scoring import engine, scores

with engine(sys.argv[1], 1, distributed_executor_backend="ray", dtype="float32") as llm:
    print("result", json.dumps(scores(llm)))
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    rank = psutil.Process(llm._engine._backend.pids[0])
    assert rank.environ().get("RAY_USAGE_STATS_ENABLED", "0") == "0"
    commands = [" ".join(each.cmdline()) for each in psutil.Process().children()]
    assert not [each for each in commands if "dashboard.py" in each]
assert not ray.is_initialized()
"""


def run(*arguments, attempts=3):
    # Ray puts its sockets in here, and their paths must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        environment = {"RAY_ADDRESS": "local", "RAY_TMPDIR": temporary, **PRIVATE_ENVIRONMENT}
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
        )
    # Ray gives a node a fixed 30 s to start, which a busy machine can miss.
    if attempts > 1 and "timed out during startup" in done.stderr:
        return run(*arguments, attempts=attempts - 1)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.splitlines()


@pytest.mark.parametrize("script", [TWO_NODES, OWN_CLUSTER], ids=["two nodes", "own cluster"])
def test_ranks_on_ray_give_the_logits_of_one(tiny, script):
    (line,) = [each for each in run("-c", script, tiny("llama")) if each.startswith("result ")]
    assert_close(json.loads(line[7:]), scores_from(tiny("llama"), dtype="float32"))


def test_the_ray_data_example(tiny, tmp_path):
    prompts = [f"Question {number}" for number in range(6)]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    script = ROOT / "examples" / "offline_inference" / "ray_data_batch_inference.py"
    paths = ["--input", tmp_path / "prompts.txt", "--output", tmp_path / "out"]
    run(script, "--model", tiny("llama"), *paths, "--replicas", 2, "--max-tokens", 4)
    files = (tmp_path / "out").iterdir()
    rows = [json.loads(line) for path in files for line in path.read_text().splitlines()]
    assert sorted(row["prompt"] for row in rows) == prompts
    assert any(row["completion"] for row in rows)
