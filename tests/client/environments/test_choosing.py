import os
import venv

import pytest

from rota.client.environments import choosing
from rota.client.submit import drafts


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("my project")
    venv.create(directory / ".venv", symlinks=True)
    files = {
        ".venv/bin/tool": f"#!/bin/sh\n'''exec' '{directory}/.venv/bin/python' \"$0\" \"$@\"\n' '''\n",
        "train.py": "#!/usr/bin/env python3\n",
        "outer.sh": "sh inner.sh\n",
        "inner.sh": "timeout 5 python train.py\n",
        "plain.sh": "#!/bin/sh\n# no python here\nsh plain.sh\n",
        "Makefile": "all:\n\tpython train.py\n",
        "snakes.txt": "python\n",
    }
    for name, text in files.items():
        (directory / name).write_text(text)
        (directory / name).chmod(0o644 if name in ("snakes.txt", "inner.sh", "Makefile") else 0o755)
    return directory


@pytest.mark.parametrize(
    ("command", "is_brought"),
    [
        (["python", "train.py"], True),
        (["tool"], True),
        (["./train.py"], True),
        (["./outer.sh"], True),
        (["make"], True),
        (["sh", "-c", "$INTERPRETER train.py"], True),
        (["./plain.sh"], False),
        (["wc", "snakes.txt"], False),
        (["/usr/bin/python3", "-V"], False),
    ],
)
def test_the_environment_goes_only_with_a_command_that_runs_its_python(project, command, is_brought):
    env = {"PATH": f"{project}/.venv/bin:{os.defpath}", "INTERPRETER": "python3"}
    draft = drafts.of_command(command, {"cwd": project, "env": env})
    assert choosing.environment_for(draft) == (f"{project}/.venv" if is_brought else "")
