import os
import subprocess
import sys
from pathlib import Path


def test_kernels_and_replay_under_the_triton_interpreter():
    here = Path(__file__).parent
    cases = sorted(here.glob("*_cases.py"))
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *cases],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
