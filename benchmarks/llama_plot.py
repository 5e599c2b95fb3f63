"""Draws docs/llama.png from the tables of docs/llama.md."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROWS = {
    cells[0]: cells[1:]
    for line in (DOCS / "llama.md").read_text("utf-8").splitlines()
    if (cells := [each.strip() for each in line.split("|")[1:-1]])
}
GPUS, FILES = ("CUDA", "Vulkan", "WebGPU"), ("Q4_0", "Q8_0", "Q4_K_M")
# A title, the rows to draw, and the column of each kind of bar.
PANELS = (
    ("Llama-8B in 4 bits, H100\ndecoding", GPUS, {"coopmat": 0}),
    ("SmolLM2-135M, CPU\ndecoding", FILES, {"coopmat": 0, "llama.cpp": 1}),
    ("SmolLM2-135M, CPU\nprefill", FILES, {"coopmat": 3, "llama.cpp": 4}),
)

figure = Figure(figsize=(9, 2.8), layout="constrained")
for axes, (title, rows, columns) in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
    for number, (label, column) in enumerate(columns.items()):
        places = [place + 0.4 * (number - (len(columns) - 1) / 2) for place in range(len(rows))]
        rates = [float(ROWS[row][column].replace(",", "")) for row in rows]
        axes.bar_label(
            axes.bar(places, rates, 0.4, label=label, color=("C0", "silver")[number]), fmt="%.0f", fontsize=8
        )
    axes.set_xticks(range(len(rows)), rows)
    axes.set_title(title, fontsize=10)
    axes.margins(y=0.1)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
figure.supylabel("tokens a second", fontsize=9)
figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", fontsize=8, frameon=False)
figure.savefig(DOCS / "llama.png", dpi=110)
