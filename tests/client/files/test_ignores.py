import contextlib
import shutil
import stat
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota.client.files import snapshots
from rota.host.files.archives import decode_manifest

FILES = ["a.log", "b.py", "d/a.log", "d/b.py", "d/e/a.log", "d/e/b.py", "e/b.py", "e/d/b.py"]
GLOBS = ["*", "*.log", "*.py", "d", "d/", "e/", "/e", "d/*", "d/**", "*/", "**/e", "d/e", "/*", "d/**/b.py"]
RULES = st.lists(st.sampled_from([sign + glob for glob in GLOBS for sign in ("", "!")]), max_size=4)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git to compare with")
@given(RULES, RULES)
def test_a_snapshot_ignores_what_git_does(tmp_path_factory, outer, inner):
    top = tmp_path_factory.mktemp("project")
    for name in FILES:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).touch()
    (top / ".gitignore").write_text("\n".join(outer))
    (top / "d/.gitignore").write_text("\n".join(inner))
    subprocess.run(["git", "init", "--quiet"], cwd=top, check=True)
    command = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    expected = subprocess.check_output(command, cwd=top, text=True).split()
    with contextlib.closing(snapshots.take(str(top))) as taken:
        entries = decode_manifest(taken.blobs[taken.snapshot.manifest].read_bytes())
    assert {entry.path for entry in entries if stat.S_ISREG(entry.mode)} == set(expected)
