"""Write a run's results into README.md and docs/benchmarks.md, between their markers."""

import argparse
import re
import sys
from pathlib import Path
from statistics import median

from bench import plan, plots, tables
from bench.case import Target
from bench.results import Run

ROOT = Path(__file__).parents[1]
# The README shows each of these cases at its largest shape.
HEADLINE_LABELS = {
    "LinearRegression": "`LinearRegression`",
    "table_flights": "`Ridge` on a raw table",
    "pipeline_cross_val_score": "`cross_val_score` of a pipeline",
    "LassoCV": "`LassoCV`",
    "LogisticRegression": "`LogisticRegression`",
    "absorb_flights": "fixed effects with clustered errors",
    "curve_fit": "`curve_fit`",
    "PCA": "`PCA`",
    "LDA": "`LinearDiscriminantAnalysis`",
    "FastICA": "`FastICA`",
    "KMeans": "`KMeans`",
    "Isomap": "`Isomap`",
    "TSNE": "`TSNE`",
    "UMAP": "`UMAP`",
}


def _format_rows(rows, *columns):
    selected_rows = [{column: row[column] for column in columns} for row in rows]
    return tables.format_table(selected_rows, is_padded=False) if rows else "None."


def _list_speed_rows(results):
    return [
        row | {"X": f"{row['X']}, threads: {result.threads}"} if result.series == "threads" else row
        for result in results
        for row in tables.generate_speed_rows(result)
    ]


def _format_headline(run, results):
    rows = []
    for name, label in HEADLINE_LABELS.items():
        if candidates := [result for result in results if result.case == name]:
            result = max(candidates, key=lambda result: result.shape.n * result.shape.d)
            peer, ratio = result.select_peer(Target()), result.compute_ratio(Target())
            rows.append(
                {
                    "method": label,
                    "X": tables.format_shape(result.shape),
                    "time": tables.format_duration(result.fastml_measurement.seconds),
                    "fastest peer": peer.name if peer else "",
                    "ratio": tables.format_ratio(ratio) if peer else "",
                }
            )
    return (
        f"Measured on {run.machine['processor']}, {run.machine['threads']} threads.\n\n"
        + _format_rows(rows, "method", "X", "time", "fastest peer", "ratio")
    )


def _format_summary(results):
    """Count the ratios over other libraries, leaving out fastml's own fits in memory."""
    ratios = [
        result.compute_ratio(Target())
        for result in results
        if (peer := result.select_peer(Target())) and not peer.name.startswith("fastml")
    ]
    return (
        f"Over {len(ratios)} jobs, the median ratio against the fastest peer is "
        f"{tables.format_ratio(median(ratios))}, and {sum(ratio < 1 for ratio in ratios)} ratios "
        "are under 1×."
    )


def build_blocks(run, plot_paths):
    """Return the Markdown of each marked block, by name."""
    all_results = plan.sort_results(run.select_results())
    results = [result for result in all_results if not result.failure]
    targets = [result for result in results if result.series == "targets"]
    speed_rows = _list_speed_rows(result for result in results if result.series != "memory")
    target_rows, columns = _list_speed_rows(targets), ("case", "X", "fastml", "peer", "ratio")
    losses = [row for row in speed_rows if row["status"] in ("SLOWER", "WRONG")]
    memory_rows = [
        row
        for result in results
        if result.series == "memory"
        for row in tables.generate_memory_rows(result)
    ]
    failures = tables.list_failure_rows(all_results)
    return {
        "headline": f"{_format_headline(run, targets)}\n\n{_format_summary(targets)}"
        + "".join(
            f"\n\n![The kernels' times against the number of rows](docs/pictures/{path.name})"
            for path in plot_paths
            if path.stem == "scaling-n"
        ),
        "machine": tables.format_machine(run, is_padded=False),
        "results": f"{_format_summary(targets)} Rows: {tables.count_statuses(target_rows)}.\n\n"
        + _format_rows(target_rows, *columns, "target", "status"),
        "losses": _format_rows(losses, *columns, "status")
        + "".join(f"\n\n{row['case']} failed on {row['X']}: {row['cause']}" for row in failures),
        "memory": _format_rows(memory_rows, "case", "X", "size of X", "fastml", "peers", "status"),
        "scaling": "\n\n".join(f"![{path.stem}](pictures/{path.name})" for path in plot_paths),
    }


def replace_blocks(text, blocks):
    """Return `text` with the content after each ``<!-- generated: NAME -->`` replaced."""
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n{blocks[match[2]]}\n\n{match[3]}",
        text,
        flags=re.DOTALL,
    )


def publish_run(run, root):
    results = plan.sort_results(run.select_results())
    blocks = build_blocks(run, plots.write_plots(run.machine, results, root / "docs/pictures"))
    for path in (root / "README.md", root / "docs/benchmarks.md"):
        path.write_text(replace_blocks(path.read_text(encoding="utf-8"), blocks), encoding="utf-8")


def main(arguments):
    parser = argparse.ArgumentParser("python -m bench.publish", description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, default="bench-results")
    json_path = parser.parse_args(arguments).directory / "results.json"
    if not json_path.exists():
        sys.exit(f"No timings in {json_path}.")
    publish_run(Run.load(json_path), ROOT)


if __name__ == "__main__":
    main(sys.argv[1:])
