"""Python projects, wheels and environments that uv can build and install with no index."""

import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

from uv import find_uv_bin

_BACKEND = """\
import pathlib, zipfile

def _wheel(directory, files):
    info = "fitlib-1.0.dist-info"
    files[f"{info}/METADATA"] = "Metadata-Version: 2.1\\nName: fitlib\\nVersion: 1.0\\nRequires-Dist: xxhash\\n"
    files[f"{info}/METADATA"] += "Provides-Extra: more\\nRequires-Dist: extra; extra == 'more'\\n"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[f"{info}/entry_points.txt"] = "[console_scripts]\\nfit = fitlib:main\\n"
    files[f"{info}/RECORD"] = ""
    with zipfile.ZipFile(f"{directory}/fitlib-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(zipfile.ZipInfo(name), text)
    return "fitlib-1.0-py3-none-any.whl"

def build_wheel(directory, *_, **__):
    modules = pathlib.Path("src/fitlib").glob("*.py")
    return _wheel(directory, {f"fitlib/{path.name}": path.read_text() for path in modules})

def build_editable(directory, *_, **__):
    return _wheel(directory, {"fitlib.pth": str(pathlib.Path("src").resolve())})
"""
_PROJECT = {
    ".gitignore": "data/\n.venv/\n_version.py\n",
    "backend.py": _BACKEND,
    "pyproject.toml": """\
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "fitlib"
version = "1.0"
requires-python = ">=3.11"
dependencies = ["xxhash"]
optional-dependencies = { more = ["extra"] }
""",
    "src/fitlib/_version.py": "VERSION = '1.0'\n",
    "src/fitlib/__init__.py": """\
import xxhash
from fitlib._version import VERSION

def fit():
    return f"{VERSION} {xxhash.VERSION} {xxhash.xxh64_hexdigest(open('data/x.csv', 'rb').read())}"

def main():
    print(fit())
""",
    "train.py": "import fitlib\nfitlib.main()\n",
    "data/x.csv": "1,2,3\n",
}


def write_project(directory):
    """It has a package of its own under src/, a compiled dependency, and data that git ignores."""
    for name, text in _PROJECT.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def write_wheel(folder, name, version="1.0", tag="py3-none-any"):
    """Its module has VERSION and TAG."""
    info = f"{name}-{version}.dist-info"
    path = folder / f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION, TAG = {version!r}, {tag!r}")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{info}/RECORD", f"{name}.py,,\n{info}/METADATA,,\n{info}/WHEEL,,\n{info}/RECORD,,\n")
    return path


def write_compiled_wheel(folder):
    """The xxhash that is installed here."""
    package = importlib.metadata.distribution("xxhash")
    tag = package.read_text("WHEEL").partition("Tag: ")[2].split()[0]
    with zipfile.ZipFile(folder / f"xxhash-{package.version}-{tag}.whl", "w") as wheel:
        for file in package.files:
            if "__pycache__" not in file.parts and file.name not in ("INSTALLER", "REQUESTED"):
                wheel.write(file.locate(), str(file))


def uv(*arguments, cwd=None):
    done = subprocess.run([find_uv_bin(), *map(str, arguments)], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr


def make_environment(prefix, *packages, python=sys.executable):
    uv("venv", "--no-project", f"--python={python}", prefix)
    if packages:
        install(prefix, *packages)
    return Path(prefix)


def install(prefix, *packages):
    uv("pip", "install", "--no-index", f"--python={prefix}/bin/python", *packages)


def use_only(folder, monkeypatch):
    """Have uv see the wheels in this folder, and no network."""
    variables = {"UV_FIND_LINKS": folder, "UV_NO_INDEX": 1, "UV_OFFLINE": 1, "UV_CACHE_DIR": folder / "cache"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    return folder
