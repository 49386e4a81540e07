"""The tables as Markdown, LaTeX and CSV. A name stays text in each, whatever it holds."""

import re
from collections import Counter

from fastdg.common.cells import as_text_cell, csv_line
from fastdg.common.tables import BEST, MISSING, TextTable
from fastdg.report import rounding
from fastdg.report.tables import SeedScores, Table

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
LATEX |= {letter: f"\\{letter}" for letter in "&%$#_{}"} | {"\r": " "}
# pdfLaTeX has Greek letters only in formulas.
GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi"
GREEK += " omega"
LATEX |= {letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστυφχψω", GREEK.split(), strict=True)}
CSV_COLUMNS = "data measure method target mean standard_error seeds missing_seeds"


def cells(table: Table) -> TextTable:
    """A column that is empty in every row is left out."""
    extras = {
        f"over {table.against or 'ERM'}": [_gain(row.gain()) for row in table.rows],
        "oracle (chosen by target)": [_score(row.oracle) if row.oracle else "" for row in table.rows],
        "published": [f"{row.published:.1f}" if row.published else "" for row in table.rows],
    }
    extras = {name: column for name, column in extras.items() if any(column)}
    rows = [["method", *table.shown_columns, *extras]]
    styles = {(row + 1, column + 1): BEST for row, column in table.best}
    for number, (row, *more) in enumerate(zip(table.rows, *extras.values(), strict=True), 1):
        scores = row.scores[: len(table.shown_columns)]
        rows.append([row.name, *map(_score, scores), *more])
        styles |= {(number, at): MISSING for at, score in enumerate(scores, 1) if score.wanted and not score.complete}
    return TextTable(rows, styles=styles)


def escaped(text: str) -> str:
    """For Markdown."""
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))
    return text.replace("&", "&amp;").replace("<", "&lt;")


def markdown(tables: list[Table]) -> str:
    blocks = []
    for table in tables:
        blocks += [f"### {escaped(table.title)}", cells(table).in_markup(escaped, "**{}**").markdown()]
        if table.notes:
            blocks.append("\n".join(f"- {escaped(note)}" for note in table.notes))
    return "\n\n".join(blocks) + "\n"


def latex(tables: list[Table]) -> str:
    blocks = ["% Needs \\usepackage{booktabs}. With \\usepackage{graphicx}, a table that is too wide is scaled to fit."]
    labels: Counter[str] = Counter()
    for table in tables:
        label = "-".join(re.findall(r"[a-z0-9]+", f"{table.data} {table.measure.partition(' (')[0]}".lower()))
        labels[label] += 1
        marked = cells(table).in_markup(_in_latex, r"\textbf{{{}}}").rows
        header, *rows = (" & ".join(row) + r" \\" for row in marked)
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_in_latex(' '.join([f'{table.title}.', *table.legend]))}}}",
            rf"\label{{tab:{label}{f'-{labels[label]}' if labels[label] > 1 else ''}}}",
            r"\smallskip",
            r"\providecommand{\resizebox}[3]{#3}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(marked[0]) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
        ]
        if table.details:  # LaTeX measures a caption on one line, and fails if that is a few thousand letters long
            lines.append(rf"\par\smallskip{{\footnotesize\raggedright {_in_latex(' '.join(table.details))}\par}}")
        blocks.append("\n".join([*lines, r"\end{table}"]))
    return "\n\n".join(blocks) + "\n"


def _in_latex(text: str) -> str:
    escaped = "".join(LATEX.get(letter, letter) for letter in text)
    escaped = re.sub(r"-(?=-)", "-{}", escaped)  # two hyphens would be a dash
    return re.sub(r"(?<![^ (])-(?=\d)", "$-$", escaped)


def as_csv(tables: list[Table]) -> bytes:
    """One record for each method and target, with every number in a field of its own."""
    against = next((table.against for table in tables if table.against), None)
    over = [f"over_{'baseline' if against else 'erm'}{end}" for end in ("", "_low", "_high")]
    rows = [row for table in tables for row in table.rows]
    wanted = {
        "oracle_chosen_by_target": any(row.oracle for row in rows),
        "caveats": any(table.warnings for table in tables),
        "baseline": against,
        "standard_error_as_domainbed": any(row.is_theirs for row in rows),
        "oracle_definition": any(table.has_oracle for table in tables),
    }
    fields = [*CSV_COLUMNS.split(), *over, "published", *filter(wanted.get, wanted)]
    records = []
    for table in tables:
        for row in table.rows:
            names = {"data": table.data, "measure": table.measure, "method": row.name}
            names["oracle_definition"] = row.oracle_is if table.has_oracle else ""
            for number, target in enumerate(table.columns):
                gain = row.gain(number)
                texts = {"target": target, "caveats": " ".join(row.caveats[number])}
                texts["baseline"] = against if gain and against else ""
                records.append(_record(names | texts, row.scores[number]) | dict(zip(over, _ends(gain), strict=True)))
            oracle = row.oracle.mean if row.oracle and row.oracle.complete else None
            records[-1] |= {"published": _number(row.published), "oracle_chosen_by_target": _number(oracle)}
    return b"".join(map(csv_line, [fields, *([record.get(field, "") for field in fields] for record in records)]))


def _record(names: dict[str, str], score: SeedScores) -> dict[str, str]:
    record = {field: as_text_cell(name) for field, name in names.items()}
    record |= {"seeds": str(len(score.by_seed)), "missing_seeds": str(score.wanted - len(score.by_seed))}
    if score.complete:
        record |= {"mean": _number(score.mean), "standard_error": _error(score)}
        record["standard_error_as_domainbed"] = _number(score.error_as_domainbed)
    return record


def _ends(gain: SeedScores | None) -> list[str]:
    """Its mean, and the ends of its interval."""
    ends = rounding.ends(*interval) if gain and (interval := gain.interval()) else (None, None)
    return list(map(_number, [gain.mean if gain else None, *ends]))


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:z.1f}"


def _error(score: SeedScores) -> str:
    return _number(score.standard_error and max(score.standard_error, 0.1))  # rounding never makes it vanish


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
