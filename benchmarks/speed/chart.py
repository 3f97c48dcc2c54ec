"""The README's chart."""

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

LINES = {
    "peer: history + SQL + trim": ("RunnableWithMessageHistory + trim_messages", "#c44e52"),
    "peer: llama-index Memory": ("llama-index Memory", "#8c8c8c"),
    "memory": ("RunnableWithMemory", "#1f6fb5"),
}


def draw(results, path):
    figure = Figure(figsize=(7, 3.4), layout="tight")
    axes = figure.subplots()
    for case, (label, colour) in LINES.items():
        sizes = list(results[case])
        axes.loglog(sizes, [results[case][n]["cpu"] for n in sizes], "o-", label=label, c=colour)
    axes.set(xlabel="Messages in the conversation", ylabel="CPU ms a turn, on SQLite")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, metadata={"Date": None})
