"""Format results as Markdown tables, padded to align in a terminal."""

from collections import Counter

from bench.results import LOWER_BOUND_MARGIN

LEGEND = f"""\
A ratio is the peer's median time divided by fastml's. **met (lower bound)**: within
{LOWER_BOUND_MARGIN}× of the hardware lower bound. **below target**: not slower than the peer, but
under the target. **SLOWER**: slower than the peer.
**WRONG**, or * after a peer: the result was outside the tolerance."""


def format_duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def format_table(rows, is_padded=True):
    """Format `rows`, dictionaries with identical keys, as a Markdown table."""
    lines = [list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) * is_padded for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width or 3) for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def format_shape(shape):
    details = [shape.form] * (shape.form != "float64") + ["weighted"] * shape.weighted
    details += [shape.columns] * (shape.columns != "plain")
    return ", ".join([f"{shape.n:,} × {shape.d:,}", *details])


def format_ratio(ratio):
    return f"{ratio:.2f}×" if ratio < 3 else f"{ratio:.1f}×" if ratio < 30 else f"{ratio:,.0f}×"


def _format_job_cells(result):
    cells = {"case": result.case, "X": format_shape(result.shape)}
    return cells if result.series in ("targets", "memory") else cells | {"threads": result.threads}


def _format_labeled_value(measurement, value):
    return f"{measurement.name}{'' if measurement.is_correct else '*'} {value}"


def _format_target(target):
    return f"{round(target.ratio, 2):,g}×" if target.ratio else format_duration(target.seconds)


def generate_speed_rows(result):
    seconds, listed_peers = result.fastml_measurement.seconds, set()
    for target in sorted(result.targets, key=lambda target: -(target.ratio or 0)):
        selected_peer = result.select_peer(target)
        if selected_peer in listed_peers or (target.against and not selected_peer):
            continue  # already listed with a higher target, or not installed
        listed_peers.add(selected_peer)
        incorrect_peers = [
            peer
            for peer in result.peers
            if not (peer.is_correct or peer is selected_peer or target.against)
        ]
        displayed_peers = [selected_peer, *incorrect_peers] if selected_peer else []
        yield {
            **_format_job_cells(result),
            "fastml": format_duration(seconds),
            "peer": ", ".join(
                _format_labeled_value(peer, format_duration(peer.seconds))
                for peer in displayed_peers
            ),
            "lower bound": format_duration(result.lower_bound) if result.lower_bound else "",
            "ratio": format_ratio(result.compute_ratio(target)) if selected_peer else "",
            "target": _format_target(target),
            "status": result.get_status(target),
        }


def generate_memory_rows(result):
    def format_megabytes(byte_count):
        return f"{byte_count / 1e6:.1f} MB"

    yield {
        **_format_job_cells(result),
        "size of X": format_megabytes(result.shape.byte_count),
        "fastml": format_megabytes(result.fastml_measurement.byte_count),
        "peers": ", ".join(
            _format_labeled_value(peer, format_megabytes(peer.byte_count)) for peer in result.peers
        ),
        "limit": format_megabytes(result.memory_limit),
        "status": result.get_memory_status(),
    }


SECTIONS = {
    "Targets": (("targets",), generate_speed_rows),
    "Extra peak memory": (("memory",), generate_memory_rows),
    "Scaling": (("n", "d", "threads"), generate_speed_rows),
}


def count_statuses(rows):
    status_counts = Counter(row["status"] for row in rows).most_common()
    return ", ".join(f"{count} {status}" for status, count in status_counts)


def list_failure_rows(results):
    return [
        _format_job_cells(result)
        | {"threads": result.threads, "series": result.series, "cause": result.failure}
        for result in results
        if result.failure
    ]


def format_sections(results):
    """Return a Markdown section, with its status counts, for each title that has results."""
    sections = {}
    for title, (series, generate_rows) in SECTIONS.items():
        rows = [
            row
            for result in results
            if result.series in series and result.fastml_measurement
            for row in generate_rows(result)
        ]
        if rows:
            sections[title] = f"## {title}: {count_statuses(rows)}\n\n{format_table(rows)}"
    if failures := list_failure_rows(results):
        sections["Failed"] = f"## Failed: {len(failures)}\n\n{format_table(failures)}"
    return sections


def format_machine(run, is_padded=True):
    """Return a table of the hardware and of each Python environment."""
    rows = [*run.machine.items()]
    rows += [(f"Python {entry['python']}", entry["packages"]) for entry in run.environments]
    return format_table([{"machine": key, "": value} for key, value in rows], is_padded)


def format_report(run, results, plot_paths):
    images = [f"![{path.stem}]({path.name})" for path in plot_paths]
    sections = format_sections(results).values()
    parts = ["# Benchmark results", format_machine(run), LEGEND, *sections, *images]
    return "\n\n".join(parts) + "\n"
