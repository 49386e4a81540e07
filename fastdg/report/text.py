"""The tables as Markdown, LaTeX and CSV. A name stays text in each, whatever it holds."""

import re
from collections import Counter
from collections.abc import Callable

from fastdg.common.cells import csv_line
from fastdg.common.text import as_text_cell
from fastdg.report import rounding
from fastdg.report.tables import SeedScores, Table

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
LATEX |= {letter: f"\\{letter}" for letter in "&%$#_{}"} | {"\r": " "}
# pdfLaTeX has Greek letters only in formulas.
GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi"
GREEK += " omega"
LATEX |= {letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστυφχψω", GREEK.split(), strict=True)}
CSV_COLUMNS = "data measure method target mean standard_error seeds missing_seeds over_erm over_erm_low over_erm_high"


def cells(table: Table) -> list[list[str]]:
    """The header, and then each row. A column that is empty in every row is left out."""
    extras = {
        "over ERM": [_gain(row.gain) for row in table.rows],
        "oracle (chosen by target)": [_score(row.oracle) if row.oracle else "" for row in table.rows],
        "published": [f"{row.published:.1f}" if row.published else "" for row in table.rows],
    }
    extras = {name: column for name, column in extras.items() if any(column)}
    body = [
        [row.name, *map(_score, row.shown_scores), *(column[n] for column in extras.values())]
        for n, row in enumerate(table.rows)
    ]
    return [["method", *table.shown_columns, *extras], *body]


def markdown(tables: list[Table]) -> str:
    def escaped(text: str) -> str:
        text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))
        return text.replace("&", "&amp;").replace("<", "&lt;")

    blocks = []
    for table in tables:
        rows = _marked(table, escaped, "**{}**")
        widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        padded = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
        blocks.append(f"### {escaped(table.title)}")
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in padded))
        if table.notes:
            blocks.append("\n".join(f"- {escaped(note)}" for note in table.notes))
    return "\n\n".join(blocks) + "\n"


def latex(tables: list[Table]) -> str:
    blocks = ["% Needs \\usepackage{booktabs}. With \\usepackage{graphicx}, a table that is too wide is scaled to fit."]
    labels: Counter[str] = Counter()
    for table in tables:
        label = "-".join(re.findall(r"[a-z0-9]+", f"{table.data} {table.measure.partition(' (')[0]}".lower()))
        labels[label] += 1
        header, *rows = (" & ".join(row) + r" \\" for row in _marked(table, _in_latex, r"\textbf{{{}}}"))
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_in_latex(' '.join([f'{table.title}.', *table.legend]))}}}",
            rf"\label{{tab:{label}{f'-{labels[label]}' if labels[label] > 1 else ''}}}",
            r"\smallskip",
            r"\providecommand{\resizebox}[3]{#3}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(cells(table)[0]) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
        ]
        if table.details:  # LaTeX measures a caption on one line, and fails if that is a few thousand letters long
            lines.append(rf"\par\smallskip{{\footnotesize\raggedright {_in_latex(' '.join(table.details))}\par}}")
        blocks.append("\n".join([*lines, r"\end{table}"]))
    return "\n\n".join(blocks) + "\n"


def _in_latex(text: str) -> str:
    escaped = "".join(LATEX.get(letter, letter) for letter in text)
    return re.sub(
        r"(?<![^ (])-(?=\d)", "$-$", re.sub(r"-(?=-)", "-{}", escaped)
    )  # a minus, and no dash from two hyphens


def _marked(table: Table, escaped: Callable[[str], str], bold: str) -> list[list[str]]:
    rows = [list(map(escaped, row)) for row in cells(table)]
    for row, column in table.best:
        rows[row + 1][column + 1] = bold.format(rows[row + 1][column + 1])
    return rows


def as_csv(tables: list[Table]) -> bytes:
    """One record for each method and target, with every number in a field of its own."""
    fields = [*CSV_COLUMNS.split(), "published"]
    if any(row.oracle for table in tables for row in table.rows):
        fields.append("oracle_chosen_by_target")
    if any(table.warnings for table in tables):
        fields.append("caveats")
    records = []
    for table in tables:
        for row in table.rows:
            names = {"data": table.data, "measure": table.measure, "method": row.name}
            for number, target in enumerate(table.columns):
                gain = row.scores[number].minus(row.baseline[number]) if row.baseline else None
                texts = {"target": target, "caveats": " ".join(row.caveats[number])}
                records.append(_record(names | texts, row.scores[number], gain))
            texts = {"target": table.last_column, "caveats": " ".join(row.all_caveats)}
            record = _record(names | texts, row.average, row.gain)
            oracle = row.oracle.mean if row.oracle and row.oracle.complete else None
            records.append(record | {"published": _number(row.published), "oracle_chosen_by_target": _number(oracle)})
    return b"".join(map(csv_line, [fields, *([record.get(field, "") for field in fields] for record in records)]))


def _record(names: dict[str, str], score: SeedScores, gain: SeedScores | None) -> dict[str, str]:
    record = {field: as_text_cell(name) for field, name in names.items()}
    record |= {"seeds": str(len(score.by_seed)), "missing_seeds": str(score.wanted - len(score.by_seed))}
    if score.complete:
        record |= {"mean": _number(score.mean), "standard_error": _error(score)}
    if gain:
        low, high = rounding.ends(*interval) if (interval := gain.interval()) else (None, None)
        record |= {"over_erm": _number(gain.mean), "over_erm_low": _number(low), "over_erm_high": _number(high)}
    return record


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:z.1f}"


def _error(score: SeedScores) -> str:
    return _number(score.standard_error and rounding.error(score.standard_error))


def _score(score: SeedScores) -> str:
    if not score.wanted:
        return "-"
    if not score.complete:
        return f"missing {score.wanted - len(score.by_seed)} of {score.wanted}" if score.wanted > 1 else "missing"
    return _number(score.mean) + (f" ± {error}" if (error := _error(score)) else "")


def _gain(gain: SeedScores | None) -> str:
    if gain is None:
        return ""
    interval = (exact := gain.interval()) and rounding.ends(*exact)
    return f"{gain.mean:+z.1f}" + (f" ({interval[0]:+z.1f} to {interval[1]:+z.1f})" if interval else "")
