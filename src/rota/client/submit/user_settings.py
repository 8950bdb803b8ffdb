"""A user's own defaults for their jobs, on whichever cluster."""

import os

from rota.errors import UsageError


def path() -> str:
    """Not by platformdirs, which takes a tenth of a submit to import."""
    return os.path.join(
        os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "rota", "user.toml"
    )


def defaults() -> dict[str, tuple[str, ...]]:
    """As the values of those options."""
    if not os.path.exists(file := path()):
        return {}
    import tomllib

    from rota.model import toml_sections
    from rota.model.jobs import submissions
    from rota.model.options import storing

    def parse(name: str) -> toml_sections.Parser:
        def checked(value: object) -> object:
            values = storing.parse({name: value})
            submissions.check_options(storing.store(storing.PLAIN, values))
            return values[name]

        return checked

    try:
        with open(file, encoding="utf-8-sig") as opened:
            given = tomllib.loads(opened.read())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {file}: {error}") from None
    return toml_sections.parse(given, {name: parse(name) for name in ("notify", "mail", "notify_on")}, file)
