"""The table of job options as click's options, and the help that shows them in groups."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import click

from rota.client.api.change_options import says_none
from rota.model.options import table
from rota.model.options.option import Option

_FILE = click.Path(allow_dash=True, readable=False)


class TakesJobOptions(click.Command):
    """Its help has its own options first, and then a section for each group of the table."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (param for param in self.get_params(ctx) if isinstance(param, click.Option))
        records = {option.name: option.get_help_record(ctx) for option in options}
        sections = {"Options": [name for name in records if name not in table.OPTIONS]}
        for group in table.GROUPS:
            sections[group.title] = [option.name for option in group.options]
        for title, names in sections.items():
            if rows := list(filter(None, map(records.get, names))):
                with formatter.section(title):
                    formatter.write_dl(rows)


class TakesCommand(TakesJobOptions):
    """Options end at the first word, and `--` before that word says that it is a command."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = list(args)
        rest = super().parse_args(ctx, args)
        before = given[: len(given) - len(ctx.params.get("words") or ())]
        ctx.params["dashes"] = before[-1:] == ["--"]
        return rest


def of_command() -> list[click.Parameter]:
    return of(table.OPTIONS.values())


def of_shell() -> list[click.Parameter]:
    return of(option for group in table.GROUPS if group.with_terminal for option in group.options)


def of(options: Iterable[Option]) -> list[click.Parameter]:
    return [_click_option(option) for option in options if not option.python_only]


def of_alter() -> list[click.Parameter]:
    """Those that cannot be altered are there too, hidden, so that they are refused with the reason."""
    return [_click_option(option, alters=True) for option in table.OPTIONS.values() if not option.python_only]


@cache  # commands share them, since making one for each would slow every start
def _click_option(option: Option, *, alters: bool = False) -> click.Option:
    kind = option.kind
    hidden = alters and option.fixed is not None
    if not kind.metavar:
        flags = f"{option.flag}/{option.negation}" if kind.negated or alters else option.flag
        return click.Option([flags, option.name], is_flag=True, default=None, help=option.help, hidden=hidden)
    word_type: click.ParamType[Any] = _FILE if kind.is_path else click.STRING
    if kind.choices:
        word_type = click.Choice(kind.choices, case_sensitive=False)
    return click.Option(
        [option.flag, option.name],
        type=word_type,
        metavar=None if kind.choices else kind.metavar,
        multiple=kind.repeats,
        help=option.help,
        hidden=hidden,
    )


def typed(given: dict[str, Any], *, alters: bool = False) -> Any:
    """As keywords, and only those that were typed, so that a script's directives count for the rest."""
    keywords = {}
    for name, words in given.items():
        if words is None or words == ():
            continue
        option = table.OPTIONS[name]
        if alters and (option.fixed or says_none(words)):
            keywords[name] = words
        else:
            keywords[name] = option.read(words)
    return keywords
