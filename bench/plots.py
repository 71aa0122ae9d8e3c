"""Log-log scaling plots: one figure per series, one panel per case, with the lower bound."""

from collections import defaultdict
from itertools import cycle
from math import ceil

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from bench.tables import format_duration

AXES = {
    "n": ("rows n", lambda result: result.shape.n),
    "d": ("columns d", lambda result: result.shape.d),
    "threads": ("threads", lambda result: result.threads),
}
# The Okabe-Ito palette and distinct markers keep the lines distinguishable with color blindness.
STYLES = {
    "fastml": {"color": "#D55E00", "marker": "o", "linewidth": 2.6, "markersize": 6, "zorder": 5},
    "NumPy": {"color": "#0072B2", "marker": "s"},
    "scikit-learn": {"color": "#56B4E9", "marker": "D"},
    "oneDAL": {"color": "#009E73", "marker": "^"},
    "intelex": {"color": "#009E73", "marker": "v"},
    "tabmat": {"color": "#CC79A7", "marker": "P"},
    "Numba loop": {"color": "#E69F00", "marker": "x", "linestyle": "--"},
    "Python loop": {"color": "#444444", "marker": "+", "linestyle": ":"},
}
FALLBACK_COLORS = ("#882255", "#332288", "#999933", "#44AA99")


def _format_count(value):
    exponent = len(str(value)) - 1
    return f"$10^{{{exponent}}}$" if value == 10**exponent and exponent > 1 else f"{value:,}"


def _draw_panel(axes, series, results, styles):
    label, get_x = AXES[series]
    results = sorted(results, key=get_x)
    x_values = [get_x(result) for result in results]
    lines = defaultdict(list)
    for x, result in zip(x_values, results, strict=True):
        for measurement in result.measurements:
            lines[measurement.name].append((x, measurement.seconds))
    for name, points in lines.items():
        style = {"linewidth": 1.4, "markersize": 4.5} | styles[name]
        axes.loglog(*zip(*points, strict=True), label=name, **style)

    lower_bounds = [result.lower_bound for result in results]
    if all(lower_bounds):
        axes.loglog(x_values, lower_bounds, color="0.6", linewidth=1)
        bottom = axes.get_ylim()[0]
        axes.fill_between(
            x_values, bottom, lower_bounds, color="0.88", linewidth=0, label="hardware lower bound"
        )
        axes.set_ylim(bottom=bottom)

    n, d = results[0].shape[:2]
    fixed_sizes = {"n": f"d = {d}", "d": f"n = {n:,}", "threads": f"{n:,} × {d}"}[series]
    axes.set_title(results[0].case, loc="left", fontweight="bold")
    axes.set_title(fixed_sizes, loc="right", color="0.35", fontsize="medium")
    axes.set_xlabel(label)
    axes.set_xticks(x_values, [_format_count(x) for x in x_values])
    axes.xaxis.set_minor_locator(NullLocator())
    low, high = axes.get_ylim()
    axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5) if high / low < 300 else (1,))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_duration(seconds)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.grid(color="0.8", linewidth=0.4)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_figure(series, results_by_case, machine_info):
    column_count = min(3, len(results_by_case))
    row_count = ceil(len(results_by_case) / column_count)
    figure = Figure(figsize=(max(7, 4.2 * column_count), 3.4 * row_count + 1), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.1, w_pad=0.1)
    fallback_colors = cycle(FALLBACK_COLORS)
    styles = defaultdict(lambda: {"color": next(fallback_colors), "marker": "."}, STYLES)
    handles = {}
    for index, results in enumerate(results_by_case.values(), start=1):
        axes = figure.add_subplot(row_count, column_count, index)
        _draw_panel(axes, series, results, styles)
        handles |= {line.get_label(): line for line in axes.get_legend_handles_labels()[0]}
    names = [name for name in [*styles, "hardware lower bound"] if name in handles]
    legend_handles = [handles[name] for name in names]
    if row_count * column_count > len(results_by_case):
        legend_axes = figure.add_subplot(row_count, column_count, row_count * column_count)
        legend_axes.axis("off")
        legend_axes.legend(legend_handles, names, loc="center", frameon=False, fontsize="large")
    else:
        ncols = max(4, 3 * column_count)
        figure.legend(legend_handles, names, loc="outside lower center", ncols=ncols, frameon=False)
    hardware = f"{machine_info['processor']}, {machine_info['threads']} threads"
    figure.suptitle(f"Time per call against {AXES[series][0]} (lower is better)\n{hardware}")
    return figure


def write_plots(machine_info, results, output_directory):
    """Write a figure for each series that has results, and return their paths."""
    paths = []
    for series in AXES:
        results_by_case = defaultdict(list)
        for result in results:
            if result.series == series and not result.failure:
                results_by_case[result.case].append(result)
        if results_by_case:
            paths.append(output_directory / f"scaling-{series}.png")
            _draw_figure(series, results_by_case, machine_info).savefig(paths[-1], dpi=120)
    return paths
