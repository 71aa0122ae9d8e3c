"""A table of results as plain text, HTML or LaTeX. Every cell is literal text."""

import html
from typing import NamedTuple

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # after a line break they would be its arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': "{''}", "`": "{`}"}
)


class Report(NamedTuple):
    """A title, a table whose first row and first column are labels, and lines of notes."""

    title: str
    rows: list[list[str]]
    notes: list[str]

    def format_text(self) -> str:
        label_width, *widths = (max(map(len, column)) for column in zip(*self.rows, strict=True))
        lines = [
            "  ".join([row[0].ljust(label_width), *map(str.rjust, row[1:], widths)])
            for row in self.rows
        ]
        return "\n".join([self.title, *lines, *self.notes])

    def format_html(self) -> str:
        header, *body = ([html.escape(cell) for cell in row] for row in self.rows)
        left, right = ' style="text-align: left"', ' style="text-align: right"'
        return "\n".join(
            [
                f"<table>\n<caption>{html.escape(self.title)}</caption>\n<thead>",
                "<tr>" + "".join(f"<th{right}>{cell}</th>" for cell in header) + "</tr>",
                "</thead>\n<tbody>",
                *(
                    # MathJax would otherwise typeset the text between two dollar signs.
                    f'<tr><th{left} class="tex2jax_ignore mathjax_ignore">{label}</th>'
                    + "".join(f"<td{right}>{cell}</td>" for cell in cells)
                    + "</tr>"
                    for label, *cells in body
                ),
                "</tbody>\n<tfoot>",
                *(
                    f'<tr><td{left} colspan="{len(header)}">{html.escape(note)}</td></tr>'
                    for note in self.notes
                ),
                "</tfoot>\n</table>",
            ]
        )

    def format_latex(self) -> str:
        def format_cells(row: list[str]) -> str:
            return " & ".join(map(_format_latex_cell, row, range(len(row)))) + r" \\"

        def format_line(text: str) -> str:
            return rf"\multicolumn{{{len(header)}}}{{l}}{{{text.translate(_LATEX_ESCAPES)}}} \\"

        header, *body = self.rows
        return "\n".join(
            [
                rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
                *(format_line(self.title), r"\hline", format_cells(header), r"\hline"),
                *map(format_cells, body),
                r"\hline",
                *map(format_line, self.notes),
                r"\end{tabular}",
            ]
        )


class PrintableReports:
    """The output formats of a summary, which defines `_build_reports`."""

    def _build_reports(self, separator: str) -> list[Report]:
        """Return the tables. `separator` joins the parts of a title."""
        raise NotImplementedError

    def to_html(self) -> str:
        """Return the printed table as HTML."""
        return "\n".join(map(Report.format_html, self._build_reports(": ")))

    def to_latex(self) -> str:
        """Return the printed table as a LaTeX `tabular`, which needs no package."""
        return "\n\n".join(map(Report.format_latex, self._build_reports(": ")))

    def _repr_html_(self) -> str:
        return self.to_html()

    def __repr__(self) -> str:
        return "\n\n".join(map(Report.format_text, self._build_reports("\n")))


def _format_latex_cell(cell: str, column: int) -> str:
    """Escape `cell`, or set it as mathematics if it is a number outside the first `column`."""
    if column and cell[-1:].isdigit() and cell[0] in "-0123456789":
        mantissa, _, exponent = cell.partition("e")
        return rf"${mantissa} \times 10^{{{int(exponent)}}}$" if exponent else f"${mantissa}$"
    return cell.translate(_LATEX_ESCAPES)


def make_printable(name: str) -> str:
    """Return `name`, or its `repr` if it has line breaks or control characters."""
    return name if name.isprintable() else repr(name)
