import pytest

from rota.host.files.file_versions import WriteMode
from rota.runner.files.write_modes import in_shell_code


@pytest.mark.parametrize(
    ("code", "write_mode"),
    [
        ("echo 1 >> a.csv", WriteMode.APPENDING),
        ('./fit 2>>"$PWD/out/a.csv"; date | tee -a out/a.csv', WriteMode.APPENDING),
        ("OUT=results/a.csv  # all tasks\n./fit >> ${OUT}", WriteMode.APPENDING),
        ("[ -f a.csv ] || echo x,y > a.csv; ./fit >> a.csv", WriteMode.APPENDING_AFTER_HEADER),
        (
            'f=a.csv\nif [[ ! -s "$f" ]]; then\n  echo "x;y" >> "$f"\nfi\n./fit >> $f',
            WriteMode.APPENDING_AFTER_HEADER,
        ),
        ("./fit > a.csv", WriteMode.REPLACING),
        ("n=$(cat a.csv); echo $((n + 1)) > a.csv", WriteMode.REWRITING),
        ("date > a.csv; ./fit >> a.csv", None),
        ("rm -f a.csv; ./fit >> a.csv", None),
        ("./fit --out=a.csv; date >> a.csv", None),
        ("f=a.csv; ./fit $f; date >> $f", None),
        ("f=a.csv; f=b.csv; date >> $f", None),
    ],
)
def test_shell_code_shows_an_append_only_if_nothing_else_may_write_the_file(code, write_mode):
    assert in_shell_code(code).get("a.csv") is write_mode
