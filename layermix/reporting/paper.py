"""Tables to paste into a paper or a README. No character of a cell can act as markup."""

import re
from pathlib import Path

from pandas import DataFrame

from layermix.core.files import atomically
from layermix.reporting.findings import Exhibit, numeric_columns, readable
from layermix.sources.writing import write_table

LONG_CELL = 60
LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    # After the end of a line, a bracket or a star would be read as its option.
    | {character: f"{{{character}}}" for character in "[]*`"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        # pdfLaTeX does not know these, which the studies' tables use.
        "−": "$-$",
        "α": r"$\alpha$",
        "σ": r"$\sigma$",
    }
)


def as_latex(table: Exhibit) -> str:
    """A booktabs `tabular`, to `\\input` into a float of one's own. The caption is a comment."""
    texts = readable(table.frame)
    numeric = numeric_columns(texts)
    long = [name for name, cells in texts.items() if max(map(len, cells)) > LONG_CELL]
    wrapped = rf"p{{{0.6 / max(len(long), 2):.2f}\linewidth}}"
    kinds = "".join("r" if n in numeric else wrapped if n in long else "l" for n in texts)
    header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in _lines(texts))
    lines = [f"% {_one_line(table.caption)}", rf"\begin{{tabular}}{{{kinds or 'l'}}}"]
    lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def as_markdown(table: Exhibit) -> str:
    texts = readable(table.frame)
    numeric = numeric_columns(texts)
    header, *rows = (f"| {' | '.join(map(_markdown, row))} |" for row in _lines(texts))
    rule = "|" + "".join("---:|" if name in numeric else "---|" for name in texts)
    return "\n".join([_markdown(table.caption), "", header, rule, *rows]) + "\n"


MARKUP = {".tex": as_latex, ".md": as_markdown}


def write_exhibit(table: Exhibit, path: Path) -> None:
    """Rounded as LaTeX or Markdown, or exact in any other format of tables, as the suffix says."""
    if markup := MARKUP.get(path.suffix.lower()):
        with atomically(path) as partial:
            partial.write_text(markup(table), "utf-8", "replace")
    else:
        write_table(
            path, table.frame.astype(object).where(table.frame.notna(), None).to_dict("list")
        )


def _lines(texts: DataFrame) -> list[list[str]]:
    return [list(texts), *texts.to_numpy().tolist()]


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()


def _latex(text: str) -> str:
    escaped = _one_line(text).translate(LATEX)
    signed = re.sub(r"(?<!\S)-(?=\d)", "$-$", escaped)
    return re.sub("-(?=-)", "-{}", signed)


def _markdown(text: str) -> str:
    """Also keeps addresses from becoming links."""
    return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", _one_line(text))
