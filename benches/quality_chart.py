"""Draws quality.json as docs/quality.svg: mean KL against size."""

import re

from figures import BLUE, GREY, ORANGE, panels, read_figures, save

CURVES = {
    "snugllm": (r"int\d", BLUE),
    "llama.cpp": (r"I?Q\d_(?!0)\w+|Q8_0", GREY),
    "llama.cpp with an importance matrix": (r".*\+imatrix", ORANGE),
}


def main():
    results = read_figures("quality")
    canvas, row = panels(len(results))
    for axes, (model, rows) in zip(row, results.items(), strict=True):
        for label, (pattern, colour) in CURVES.items():
            found = (
                (mib, kl, it) for it, (mib, _, kl) in rows.items() if re.fullmatch(pattern, it)
            )
            if points := sorted(found):
                axes.plot(
                    *list(zip(*points, strict=True))[:2], "o-", color=colour, label=label, ms=3
                )
            for mib, kl, name in points if colour != ORANGE else ():
                side = {"xytext": (-4, -9), "ha": "right"} if colour == BLUE else {"xytext": (4, 2)}
                side |= {"xytext": (2, -9)} if name == "IQ4_XS" else {}
                axes.annotate(
                    name, (mib, kl), textcoords="offset points", color=colour, size=7, **side
                )
        axes.plot(*rows["Q4_0"][::2], "x", color=GREY, label="Q4_0")
        axes.set(title=model, xlabel="MiB", yscale="log", xmargin=0.14)
    row[0].set_ylabel("Mean KL, nats")
    canvas.legend(
        *row[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    save(canvas, "quality")


if __name__ == "__main__":
    main()
