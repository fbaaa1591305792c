"""Draws planned against measured peaks."""

import matplotlib.pyplot as plt

MIB = 1 << 20
PARTS = {
    "runtime": (("runtime_bytes", "request_bytes", "loading_bytes"), "#b8bec6"),
    "weights": (("weights_bytes",), "#4e79a7"),
    "KV cache": (("kv_cache_bytes",), "#f2a04b"),
    "activations and logits": (("activation_bytes", "logits_bytes"), "#6aab73"),
    "media": (("media_bytes",), "#b08bc0"),
}


def draw_chart(results, path):
    """`results` maps each case's label to its figures."""
    plt.rcParams.update({"font.size": 9, "svg.hashsalt": "snugllm", "svg.fonttype": "none"})
    figure, axes = plt.subplots(figsize=(9, 1.1 + 0.36 * len(results)), layout="constrained")
    rows = range(len(results))
    plans = [each["plan"]["ranks"] for each in results.values()]
    ends = [0.0] * len(plans)
    for label, (entries, colour) in PARTS.items():
        widths = [sum(rank[name] for rank in ranks for name in entries) / MIB for ranks in plans]
        if any(widths):
            axes.barh(rows, widths, 0.62, ends, color=colour, label=label)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    measured = [each["peak_rss_bytes"] / MIB for each in results.values()]
    axes.plot(measured, rows, "k|", markersize=20, markeredgewidth=1.6, label="measured peak RSS")
    for row, planned, peak in zip(rows, ends, measured, strict=True):
        text = f"{peak:,.0f} of {planned:,.0f} ({peak / planned:.0%})"
        place = (max(planned, peak), row)
        axes.annotate(text, place, (6, 0), textcoords="offset points", va="center")
    axes.set_yticks(rows, list(results))
    axes.set(xlim=(0, max(ends) * 1.3), ylim=(len(plans) - 0.4, -0.6), xlabel="MiB")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(PARTS) + 1, frameon=False, markerscale=0.6)
    figure.savefig(path, metadata={"Date": None})
