"""snugllm-core as a stranger gets it: packaged, then used from outside the workspace."""

import shutil
import subprocess
import tarfile
from pathlib import Path

from snugllm._native import __version__

ROOT = Path(__file__).parents[2]
# Kept between runs, so that the dependencies are compiled once.
TARGET = ("--target-dir", ROOT / "target" / "consumer")
CRATE = f"snugllm-core-{__version__}"

MANIFEST = f"""
[package]
name = "consumer"
edition = "2021"

[dependencies]
snugllm-core = {{ path = "../{CRATE}" }}
"""


def cargo(*arguments, cwd):
    done = subprocess.run(["cargo", *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_consumer_runs_the_example_against_the_packaged_crate(tmp_path):
    cargo("package", "-p", "snugllm-core", "--allow-dirty", "--no-verify", *TARGET, cwd=ROOT)
    with tarfile.open(TARGET[1] / "package" / f"{CRATE}.crate") as archive:
        archive.extractall(tmp_path, filter="data")
    assert "Apache License" in (tmp_path / CRATE / "LICENSE").read_text()

    consumer = tmp_path / "consumer"
    (consumer / "src").mkdir(parents=True)
    (consumer / "Cargo.toml").write_text(MANIFEST)
    shutil.copy(ROOT / "Cargo.lock", consumer)
    shutil.copy(tmp_path / CRATE / "examples" / "embed.rs", consumer / "src" / "main.rs")

    assert "the same answers both times" in cargo("run", *TARGET, cwd=consumer)
    tree = cargo("tree", "--prefix", "none", cwd=consumer)
    names = {line.split()[0] for line in tree.splitlines()}
    assert "snugllm-core" in names
    assert not [name for name in names if "py" in name]
