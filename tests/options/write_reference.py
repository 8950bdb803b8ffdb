"""Writes the part of docs/reference.md that comes from the table of job options."""

import re
from pathlib import Path

from rota.model.options import table

PAGE = Path(__file__).parents[2] / "docs/reference.md"
COMMAND = "python tests/options/write_reference.py"
START = f"<!-- From here to the next comment, this page is written by `{COMMAND}`. -->"
END = "<!-- The end of what is written from the table. -->"


def spelling(option):
    if option.python_only:
        return f"`{option.name}=`, in Python only"
    kind = option.kind
    flags = f"`{option.flag} {kind.metavar}`" if kind.metavar else f"`{option.flag}`"
    if kind.negated:
        flags += f", `{option.negation}`"
    return f"{flags}, in Python `{option.name}=`" if option.spelt else flags


def row(option):
    meaning = re.sub(r"(?<!\S)(--[a-z-]+|\$\w+|\S*[{*\[]\S*?)(?=[.,;]?(\s|$))", r"`\1`", option.help)
    if option.kind.choices:
        meaning += f" One of {', '.join(option.kind.choices)}."
    if option.not_in_scripts:
        meaning += " Not in `#ROTA` lines."
    alter = "" if option.fixed else "yes"
    calls = "" if option.not_for_calls else "yes"
    return f"| {spelling(option)} | {meaning} | {alter} | {calls} |"


def current_page():
    lines = [START]
    for group in table.GROUPS:
        lines += [
            "",
            f"### {group.title}",
            "",
            "| option | meaning | `alter` | `Executor` |",
            "|---|---|---|---|",
        ]
        lines += map(row, group.options)
    before, _, rest = PAGE.read_text().partition(START)
    return before + "\n".join([*lines, "", END]) + rest.partition(END)[2]


if __name__ == "__main__":
    PAGE.write_text(current_page())
