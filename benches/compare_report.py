"""Writes the results of benches/compare.py into docs/performance.md, as a table and a chart."""

import re
import statistics
from pathlib import Path

from compare_sides import MODELS

DOCS = Path(__file__).parents[1] / "docs"
RESULTS = Path(__file__).with_name("results.json")
COLOURS = {"snugllm": "#4e79a7", "llama.cpp": "#b8bec6", "ik_llama.cpp": "#7d858f"}
OURS, *PEERS = COLOURS
CHARTED = ("decode", "prefill", "16 x (128 in + 64 out)", "peak MiB")


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def lead(row):
    """Over the quicker peer. Only llama.cpp's peak is measured."""
    return row[OURS] / max(row.get(name, 0) for name in PEERS)


def against_ceiling(size, label, row):
    if label == "decode":
        rate, ceiling = row["snugllm"] * row["weights_bytes"], statistics.median(row["ceilings"])
        return f"{rate / 1e9:.1f} of {ceiling / 1e9:.1f} GB/s"
    if label == "prefill":
        rate = row["snugllm"] * 2 * MODELS[size].projection_weights
        return f"{rate / 1e9:.0f} GOP/s; FMA peak {statistics.median(row['ceilings']) / 1e9:.0f}"
    return ""


def in_order(rows):
    """Rows by model and weights, each group in the order in which it was measured."""
    groups = [(size, kind) for size in MODELS for kind in ("16-bit", "int8", "int4")]
    split = [(*key.split("|"), row) for key, row in rows.items()]
    return sorted(split, key=lambda each: groups.index(each[:2]))


def table(results):
    lines = [", ".join(f"{name}: {value}" for name, value in results["machine"].items()) + ".", ""]
    lines += [
        f"| Model | Weights | Measure | {' | '.join(COLOURS)} | Ratio | Against the hardware |"
    ]
    lines += ["|---|---|---|--:|--:|--:|--:|---|"]
    for size, weights, label, row in in_order(results["rows"]):
        name = label + " (one run)" * (len(row["runs"][0]) == 1)
        figures = [figure(row[side]) if side in row else "" for side in COLOURS]
        cells = [size, weights, name, *figures, f"{lead(row):.2f}"]
        lines.append("| " + " | ".join([*cells, against_ceiling(size, label, row)]) + " |")
    return "\n".join(lines)


def draw_chart(rows, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"font.size": 9, "svg.hashsalt": "snugllm", "svg.fonttype": "none"})
    sizes = dict.fromkeys(size for size, *_ in in_order(rows))
    shape = len(sizes), len(CHARTED)
    canvas, grid = plt.subplots(
        *shape, figsize=(12, 2.4 * len(sizes)), squeeze=False, layout="constrained"
    )
    for size, line in zip(sizes, grid, strict=True):
        line[0].set_ylabel(MODELS[size].title)
        for label, axes in zip(CHARTED, line, strict=True):
            found = {w: row for s, w, name, row in in_order(rows) if (s, name) == (size, label)}
            sides = [side for side in COLOURS if any(side in row for row in found.values())]
            for turn, side in enumerate(sides):
                offset = (turn - (len(sides) - 1) / 2) * 0.28
                heights = {
                    at + offset: it[side] for at, it in enumerate(found.values()) if side in it
                }
                bars = axes.bar([*heights], heights.values(), 0.28, color=COLOURS[side], label=side)
                axes.bar_label(bars, map(figure, heights.values()), fontsize=6)
            axes.set_xticks(range(len(found)), list(found))
            unit = " (lower is better)" if "MiB" in label else ", tokens/s"
            axes.set_title(label + unit, fontsize=9)
            axes.set(yticks=[], ymargin=0.12)
            axes.spines[["top", "right", "left"]].set_visible(False)
    legend = grid[0][0].get_legend_handles_labels()
    canvas.legend(*legend, loc="outside upper center", ncols=3, frameon=False)
    canvas.savefig(path, metadata={"Date": None})


def write_report(results, name):
    """Into the table that the page marks with the file's name, if it has one."""
    page = DOCS / "performance.md"
    generated = rf"(?<=<!-- {re.escape(name)} -->\n).*(?=<!-- /{re.escape(name)} -->)"
    page.write_text(
        re.sub(generated, lambda _: table(results) + "\n", page.read_text(), flags=re.S)
    )
    if name == RESULTS.name:
        draw_chart(results["rows"], DOCS / "performance.svg")
