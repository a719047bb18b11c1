"""Saved results as the manual's pictures."""

import matplotlib.pyplot as plt
from matplotlib.ticker import EngFormatter, NullFormatter

from benchmarks import tables

STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "pathsum",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"]


def speedups():
    columns = tables.speedups()
    figure, axes = plt.subplots(1, len(columns), figsize=(9.5, 4.4), sharey=True, sharex=True)
    for panel, colour, (title, bars) in zip(axes, COLOURS, columns.items(), strict=False):
        drawn = panel.barh(list(tables.HEADLINES), [ratio - 1 for ratio, _ in bars], 0.7, 1, color=colour)
        panel.bar_label(drawn, [label for _, label in bars], padding=3, fontsize=8)
        panel.set(title=title, xscale="log", xlim=(1, 20_000), xticks=[1, 10, 100], xticklabels=["1×", "10×", "100×"])
        panel.minorticks_off()
    axes[0].invert_yaxis()
    figure.supxlabel("speed-up over the fastest peer")
    return figure


def sweep(run):
    cases, layouts = (list(dict.fromkeys(row[key] for row in run["rows"])) for key in ("case", "layout"))
    figure, axes = plt.subplots(3, 3, figsize=(10, 8.5))
    for row in run["rows"]:
        panel, colour = axes.flat[cases.index(row["case"])], COLOURS[layouts.index(row["layout"])]
        panel.loglog(row["sizes"], row["seconds"], ".-", color=colour, label=row["layout"])
        panel.loglog(row["sizes"], row["peer_seconds"], ":", color=colour, linewidth=1)
        panel.set(**dict(zip(("title", "xlabel"), row["case"].split(", "), strict=True)))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.yaxis.set(major_formatter=EngFormatter("s"), minor_formatter=NullFormatter())
        panel.minorticks_off()
    figure.legend(*axes.flat[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"{run['hardware']}: pathsum, and dotted, torch or torchaudio")
    return figure


def draw_all():
    tables.CHARTS.mkdir(exist_ok=True)
    with plt.rc_context(STYLE):
        figures = {"speedups": speedups()} | {name: sweep(tables.saved(name)) for name in ("sweep-cuda", "sweep-cpu")}
        for name, figure in figures.items():
            figure.savefig(tables.CHARTS / f"{name}.svg", metadata={"Date": None, "Creator": None})
