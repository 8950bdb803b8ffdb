"""Which failures are the same: those whose messages differ only in numbers and paths."""

import re
from collections.abc import Collection

from rota.model.jobs.tasks import Ending

_LONGEST_DETAIL = 500
_LONGEST_SIGNATURE = 200
_WORD = r"""[^\s'"()\[\],:;=]"""
_VARYING = re.compile(
    rf"""(
        (?<!{_WORD}) {_WORD}* / {_WORD}+                      # a path
      | (?<!{_WORD}) [\w-]+ (?: \.[\w-]+ )* \.[a-z]\w{{0,6}} (?= ['":,] | $ )  # a file's name
      | \b 0x[0-9a-f]+ | \b (?= [a-f-]* [0-9] ) [0-9a-f-]{{8,}} \b (?!\.[0-9])  # an address or a hash
      | (?: (?<!\w) - )? [0-9]+ (?: [.,][0-9]+ )* (?: e[-+]?[0-9]+ )? (?: (?: [KMGT]i?B? | ms | s ) \b )?
    )""",
    re.VERBOSE,
)


def of(ending: Ending) -> str:
    if not ending.detail:
        return ending.kind
    masked = _VARYING.sub(lambda match: _mask(match[0]), ending.detail[:_LONGEST_DETAIL])
    signature = f"{ending.kind}: {masked}".replace("\0", " ")  # which PostgreSQL does not store
    return signature if len(signature) <= _LONGEST_SIGNATURE else f"{signature[:_LONGEST_SIGNATURE]}..."


def label(signature: str, endings: Collection[Ending]) -> str:
    """A message that is true of all these: a number or a path is masked only if it differs among them."""
    first = next(iter(endings))
    details = {ending.detail or "" for ending in endings}
    if len(details) == 1:
        return first.message
    split = [_VARYING.split(detail[:_LONGEST_DETAIL]) for detail in details]
    if any(parts[::2] != split[0][::2] for parts in split):
        return signature
    words = (same[0] if len(set(same)) == 1 else _mask(same[0]) for same in zip(*split, strict=True))
    is_cut = max(map(len, details)) > _LONGEST_DETAIL
    return f"{first.kind}: {''.join(words)}{'...' * is_cut}"


def _mask(text: str) -> str:
    return "<path>" if re.search(r"/|\.[a-z]", text) else "<n>"
