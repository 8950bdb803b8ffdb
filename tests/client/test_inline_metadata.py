import pytest

from rota.client.submit.inline_metadata import read
from rota.errors import UsageError

BLOCK = b'# /// script\n# requires-python = ">=3.11"\n#\n# dependencies = [\n#   "rich>=13",\n# ]\n# ///'


@pytest.mark.parametrize(
    "script",
    [
        BLOCK,
        b"#!/bin/x\n" + BLOCK + b"\n# more\nprint()",
        BLOCK.replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf" + BLOCK,
    ],
)
def test_a_block_gives_packages_and_a_version(script):
    assert read(script, "a.py") == (["rich>=13"], ">=3.11")


def test_no_block_differs_from_an_empty_one():
    assert read(b"# /// other\n# ///\n\xff", "a.py") is None
    assert read(b"# /// script\n# ///\n", "a.py") == ([], None)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"# dependencies = []\nprint()", "no closing"),
        (b"# dependencies = rich", "not valid TOML.*line 2"),
        (b"# a = '\xff'", "not valid TOML"),
        (b"# dependencies = 'rich'", "not a list"),
        (b"# dependencies = ['--upgrade']", "not a package"),
        (b"# requires-python = 3.11", "not a version"),
        (b"# ///\n\n# /// script", "more than one"),
    ],
)
def test_a_broken_block_is_refused_with_its_cause(body, cause):
    with pytest.raises(UsageError, match=cause):
        read(b"# /// script\n" + body + b"\n# ///\n", "a.py")
