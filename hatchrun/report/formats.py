"""Tables as LaTeX and terminal text. Names are escaped, so none is read as code."""

import textwrap

from hatchrun.report.table import INTERVAL, Table

_TERMINAL_COLUMNS = 100
_BOLD = "Bold: the lowest held-out NLL, and the setups whose test NLL is not clearly worse."
_LATEX = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        **{
            character: f"{{{character}}}" for character in "[]*"
        },  # otherwise LaTeX reads these as options of a preceding \\
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "–": "--",
        "\n": " ",
    }
)


def to_latex(table: Table) -> str:
    def line(*cells: str, bold: tuple[int, ...] = ()) -> str:
        texts = (cell.translate(_LATEX) for cell in cells)
        texts = (rf"\textbf{{{text}}}" if i in bold else text for i, text in enumerate(texts))
        return " & ".join(texts) + r" \\"

    lines = [
        rf"% {table.title}. Needs \usepackage{{booktabs,graphicx}}.",
        *(f"% {note.translate(_LATEX)}" for note in table.notes),
        *([f"% {_BOLD}"] if any(row.bold_cell is not None for row in table.rows) else []),
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{ll{'r' * len(table.headings)}}}",
        r"\toprule",
        line("Task", "Method", *table.headings),
    ]
    for task, rows in table.tasks.items():
        lines.append(r"\midrule")
        for i, row in enumerate(row for row in rows if row.label != INTERVAL):
            bold = () if row.bold_cell is None else (0, 1 + row.bold_cell)
            rest = line(row.label, *row.cells, bold=bold)
            indent = r"\quad " if row.is_reference else ""
            lines.append(f"{'' if i else task.translate(_LATEX)} & {indent}{rest}")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", ""])


def sentences_to_terminal(sentences: list[str]) -> str:
    """The first sentence, then the others as a list."""
    first, *rest = sentences
    items = (
        textwrap.fill(f"- {x}", _TERMINAL_COLUMNS, subsequent_indent="  ", break_on_hyphens=False)
        for x in rest
    )
    return "\n".join([textwrap.fill(first, _TERMINAL_COLUMNS), *items])


def to_terminal(table: Table) -> str:
    rows = table.rows
    title = table.title if table.subject == Table.subject else table.subject
    columns = zip(table.headings, *(row.cells for row in rows), strict=True)
    widths = [max(map(len, column)) + 2 for column in columns]
    longest = max(len(title), *(len(row.label) + 4 for row in rows))
    room = min(longest, _TERMINAL_COLUMNS - sum(widths))

    def lines(label: str, cells: list[str], indent: str = "") -> list[str]:
        first, *rest = textwrap.wrap(
            label, max(room, 20), initial_indent=indent, subsequent_indent=indent + "    "
        ) or [""]
        values = "".join(f"  {cell:<{w - 2}}" for cell, w in zip(cells, widths, strict=True))
        return [(first.ljust(room) + values).rstrip(), *rest]

    text = lines(title, table.headings)
    for task, of_task in table.tasks.items():
        text += [task] if task else []
        for row in of_task:
            text += lines(row.label, row.cells, "    " if row.is_reference else "  ")
    return "\n".join(text + [textwrap.fill(note, _TERMINAL_COLUMNS) for note in table.notes])
