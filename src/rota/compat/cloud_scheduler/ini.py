"""Reading an INI file so that whatever was not used can be named afterwards."""

import configparser
import re
from pathlib import Path

from rota.errors import UsageError

MOST_BYTES = 1 << 20


class Section:
    """Each key is taken once. No message repeats a value that could be a secret."""

    def __init__(self, name: str, values: dict[str, str]) -> None:
        self.name = name
        self.left = values

    def text(self, key: str) -> str:
        text = re.sub(r",\s*\n", ",", self.left.pop(key, "")).strip()
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
        return text[1:-1].strip() if quoted else text

    def items(self, key: str) -> list[str]:
        return [item.strip() for item in self.text(key).split(",") if item.strip()]

    def numbers(self, key: str, least: int = 0, most: int = 10**9) -> list[int]:
        items = self.items(key)
        for item in items:
            # A leading zero is most likely the end of 4,096.
            if not re.fullmatch(r"[+-]?(0|[1-9][0-9]{0,11})", item) or not least <= int(item) <= most:
                raise UsageError(
                    f"{key} in [{self.name}] holds {item[:40]!r}, which is no whole number from {least} to {most}",
                    "write numbers without a unit or a thousands separator",
                )
        return list(map(int, items))

    def number(self, key: str, least: int = 0, most: int = 10**9) -> int | None:
        found = self.numbers(key, least, most)
        if len(found) > 1:
            raise UsageError(
                f"{key} in [{self.name}] must be one number", "leave out any thousands separator"
            )
        return found[0] if found else None

    def flag(self, key: str) -> bool | None:
        text = self.text(key).lower()
        if text and text not in configparser.ConfigParser.BOOLEAN_STATES:
            raise UsageError(f"{key} in [{self.name}] is {text[:40]!r}, and not true or false")
        return configparser.ConfigParser.BOOLEAN_STATES.get(text)


def read(path: Path) -> list[Section]:
    # A secret may hold a %. It may hold # and ; too, which start a comment only after a space.
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        parser.read_string(_text(path))
    except configparser.DuplicateSectionError as error:
        problem = f"line {error.lineno} starts a second [{error.section}]"
    except configparser.DuplicateOptionError as error:
        problem = f"line {error.lineno} gives {error.option} again in [{error.section}]"
    except configparser.MissingSectionHeaderError as error:
        problem = f"line {error.lineno} comes before any [section]"
    except configparser.ParsingError as error:
        problem = f"line {error.errors[0][0]} is neither a [section] nor like `key: value`"
    else:
        sections = [Section(name.strip(), dict(parser[name])) for name in parser.sections()]
        for section in sections:
            for key, value in section.left.items():
                if re.search(r"[^,\n]\n", value) or re.match(r"\n+\w+ *[:=]", value):
                    raise UsageError(
                        f"{path}: the line after {key} in [{section.name}] is indented, which makes it part of {key}",
                        "indent all keys alike",
                    )
        return sections
    raise UsageError(f"{path}: {problem}")


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise UsageError(f"{path} is over {MOST_BYTES >> 20}M, which is too large for a configuration")
        if b"\0" not in data:
            return "\n".join(re.split(r"\r\n?|\n", data.decode("utf-8-sig")))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        pass
    raise UsageError(f"{path} is not text in UTF-8", "save it with that encoding")
