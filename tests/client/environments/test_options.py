"""What `--with` takes."""

import pytest

from rota.client.environments import options
from rota.errors import RotaError

from support import projects

PRINT_VERSION = ["python", "-c", "import extra; print(extra.VERSION)"]


@pytest.fixture
def wheels(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("wheels")
    for version in ("1.0", "2.0"):
        projects.write_wheel(folder, "extra", version)
    projects.write_compiled_wheel(folder)
    return projects.use_only(folder, monkeypatch)


@pytest.mark.parametrize(
    "value", ["data", "ruamel.yaml", "numpy>=1.0", "a[b] @ file:///c", "a @ ./b", "git+https://host/a.git"]
)
def test_a_package_stays_one_even_if_a_directory_has_its_name(tmp_path, value):
    (tmp_path / "data").mkdir()
    packages = options.read([value], None, {}, str(tmp_path)).packages
    assert (packages.requirements, packages.locked) == ((value,), ())


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["missing.txt"], "there is no missing.txt"),
        (["poetry.lock"], "cannot read poetry.lock.*poetry export"),
        (["."], "cannot read poetry.lock"),
        (["Pipfile.lock"], "pipenv requirements"),
        (["environment.yml"], "activate the environment"),
        (["./empty"], "has no setup.py"),
        (["pylock.toml"], "not valid TOML"),
        (["pylock.toml", "environment.txt"], "no other file or project"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(tmp_path, values, cause):
    for name in ("poetry.lock", "Pipfile.lock", "environment.yml", "pylock.toml", "environment.txt"):
        (tmp_path / name).write_text("?")
    (tmp_path / "empty").mkdir()
    with pytest.raises(RotaError, match=cause):
        options.read(values, None, {}, str(tmp_path))


@pytest.mark.slow
def test_a_requirements_file_is_read_as_pip_would_however_it_was_saved(cluster, wheels):
    (cluster.cwd / "pins").mkdir()
    (cluster.cwd / "pins/base.txt").write_bytes("# café\r\nextra<2\r\n".encode("utf-16"))
    (cluster.cwd / "requirements.txt").write_text("-r pins/base.txt\n")
    assert cluster.rota("run", "--with", "requirements.txt", "--", *PRINT_VERSION).stdout == "1.0\n"
    (cluster.cwd / "pins/base.txt").write_text("extra")
    assert cluster.rota("run", "--with", "requirements.txt", "--", *PRINT_VERSION).stdout == "2.0\n"
    (cluster.cwd / "pins/base.txt").write_text("extra>2")
    assert "extra>2" in cluster.rota("run", "--with", "requirements.txt", "--", "true", status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["uv.lock", "pylock.toml", "."])
def test_a_lock_file_gives_its_versions_though_there_are_newer(cluster, wheels, source):
    cluster.script(
        '[project]\nname="app"\nversion="1"\nrequires-python=">=3.11"\ndependencies=["extra"]',
        "pyproject.toml",
    )
    newer = (wheels / "extra-2.0-py3-none-any.whl").rename(wheels / "hidden")
    projects.uv("export", "--no-index", "-o", "pylock.toml", cwd=cluster.cwd)
    newer.rename(wheels / "extra-2.0-py3-none-any.whl")
    assert cluster.rota("run", "--with", source, "--", *PRINT_VERSION).stdout == "1.0\n"


@pytest.mark.slow
def test_a_project_is_installed_as_it_was_at_each_submit(cluster, wheels):
    projects.write_project(cluster.cwd)
    assert cluster.rota("run", "--with", ".", "--", "fit").stdout.startswith("1.0 ")
    assert cluster.rota("run", "--with", ".[more]", "--", *PRINT_VERSION).stdout == "2.0\n"
    (cluster.cwd / "src/fitlib/_version.py").write_text("VERSION = 'edited'")
    with cluster.executor(packages=["pyproject.toml", "extra"]) as executor:
        code = "__import__('fitlib').VERSION, __import__('extra').VERSION"
        assert executor.submit(eval, code).result() == ("edited", "2.0")
