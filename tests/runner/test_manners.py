import pytest

from rota.host.files.file_versions import Manner
from rota.runner.files.write_modes import in_shell_code


@pytest.mark.parametrize(
    ("code", "manner"),
    [
        ("echo 1 >> a.csv", Manner.APPENDING),
        ('./fit 2>>"$PWD/out/a.csv"; date | tee -a out/a.csv', Manner.APPENDING),
        ("OUT=results/a.csv  # all tasks\n./fit >> ${OUT}", Manner.APPENDING),
        ("[ -f a.csv ] || echo x,y > a.csv; ./fit >> a.csv", Manner.APPENDING_AFTER_HEADER),
        (
            'f=a.csv\nif [[ ! -s "$f" ]]; then\n  echo "x;y" >> "$f"\nfi\n./fit >> $f',
            Manner.APPENDING_AFTER_HEADER,
        ),
        ("./fit > a.csv", Manner.REPLACING),
        ("n=$(cat a.csv); echo $((n + 1)) > a.csv", Manner.REWRITING),
        ("date > a.csv; ./fit >> a.csv", None),
        ("rm -f a.csv; ./fit >> a.csv", None),
        ("./fit --out=a.csv; date >> a.csv", None),
        ("f=a.csv; ./fit $f; date >> $f", None),
        ("f=a.csv; f=b.csv; date >> $f", None),
    ],
)
def test_shell_code_shows_an_append_only_if_nothing_else_may_write_the_file(code, manner):
    assert in_shell_code(code).get("a.csv") is manner
