"""Draw docs/speed.svg from the tables in docs/performance.md: `python -m benchmarks.chart`."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
PANELS = {"H200": "Steps on the GPU", "Two CPU cores": "Steps on the CPU"}


def ratios(page, heading):
    """Each workload's ratio, from the first table under `heading`."""
    paragraphs = page.split(f"### {heading}\n")[1].split("\n\n")
    table = next(paragraph for paragraph in paragraphs if paragraph.startswith("|"))
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    column = header.index("Ratio to the fastest")
    return {row[1]: float(row[column]) for row in rows}


def main():
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharex=True)
    for axes, (title, heading) in zip(panels, PANELS.items(), strict=True):
        speeds = ratios(page, heading)
        bars = axes.barh(list(speeds), list(speeds.values()), height=0.6, color="#2a6fb0")
        axes.bar_label(bars, fmt="%.2f×", padding=3, bbox={"color": "white", "pad": 0})
        axes.axvline(1, color="black", linewidth=1, linestyle="--", zorder=1)
        axes.set_title(title)
        axes.margins(x=0.18)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Training speed; 1 is the fastest of PyTorch and JAX", fontsize="medium")
    # A fixed salt and no date, so that the file changes only when the figures do.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
