"""Keeps a benchmark's figures in a JSON file, and draws them in the docs' style."""

import json
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
BLUE, ORANGE, GREEN, GREY = "#4e79a7", "#e08a2e", "#5a9a63", "#8d949d"


def read_figures(name):
    path = Path(__file__).with_name(f"{name}.json")
    return json.loads(path.read_bytes()) if path.exists() else {}


def keep_figures(name, group, label, figures):
    results = read_figures(name)
    results.setdefault(group, {})[label] = figures
    groups = (
        f" {json.dumps(key)}: {{\n"
        + ",\n".join(f"  {json.dumps(it)}: {json.dumps(row)}" for it, row in rows.items())
        + "\n }"
        for key, rows in results.items()
    )
    Path(__file__).with_name(f"{name}.json").write_text("{\n" + ",\n".join(groups) + "\n}\n")


def panels(count):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"font.size": 9, "svg.hashsalt": "snugllm", "svg.fonttype": "none"})
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    canvas, (row,) = plt.subplots(1, count, figsize=(10, 3.6), squeeze=False, layout="constrained")
    return canvas, row


def save(canvas, name):
    canvas.savefig(DOCS / f"{name}.svg", metadata={"Date": None})
