"""Reading the `# /// script` block in which a Python script names what it needs (PEP 723)."""

import codecs
import re
import tomllib

from rota.errors import UsageError

_OPENING = re.compile(rb"^# /// script\r?$", re.MULTILINE)
_COMMENT = re.compile(rb"#(?: ([^\r\n]*))?\r?(?:\n|\Z)")
_MAX_BLOCK_BYTES = 1 << 20
_HINT = 'write `# /// script`, `# dependencies = ["numpy"]` and `# ///`, each on a line of its own'


def read(script: bytes, name: str) -> tuple[list[str], str | None] | None:
    """The script's dependencies and its requires-python, or None if it has no block."""
    script = script.removeprefix(codecs.BOM_UTF8)
    opening = _OPENING.search(script)
    if not opening:
        return None
    block = _block(script, opening.end() + 1, name)
    if _OPENING.search(script, opening.end()):
        raise UsageError(f"{name} has more than one `# /// script` block", "merge them")
    try:
        # Blank lines in front, so that an error's line number is the script's.
        table = tomllib.loads("\n" * (script.count(b"\n", 0, opening.end()) + 1) + block.decode())
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"the `# /// script` block of {name} is not valid TOML: {error}", _HINT) from None
    packages = table.get("dependencies", [])
    version = table.get("requires-python")
    if not isinstance(packages, list) or not all(isinstance(package, str) for package in packages):
        raise UsageError(f"`dependencies` in {name} is not a list of strings", _HINT)
    for package in packages:
        if not re.match(r"\s*[A-Za-z0-9]", package):
            raise UsageError(f"the dependency {package[:80]!r} in {name} is not a package", _HINT)
    if version is not None and not (isinstance(version, str) and re.match(r"\s*[0-9<>=!~]", version)):
        raise UsageError(f"`requires-python` in {name} is not a version", 'write it like ">=3.11"')
    return packages, version


def _block(script: bytes, start: int, name: str) -> bytes:
    """The block ends at the last `# ///` in its run of comments, as a string in it may hold one too."""
    lines: list[bytes] = []
    position = start
    closing = None
    while position - start <= _MAX_BLOCK_BYTES and (comment := _COMMENT.match(script, position)):
        if comment[1] == b"///":
            closing = len(lines)
        lines.append(comment[1] or b"")
        position = comment.end()
    if closing is None:
        raise UsageError(f"the `# /// script` block of {name} has no closing `# ///`", _HINT)
    return b"\n".join(lines[:closing])
