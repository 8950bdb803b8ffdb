"""Text for people and JSON for programs. Results go to stdout, and everything else to stderr."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence

import click
import msgspec

from rota.errors import RotaError
from rota.model.cluster.clouds import CloudOptions
from rota.model.jobs.job import Resources
from rota.model.reasons import describe_gpus
from rota.model.text import plain
from rota.model.units import counted, format_duration, format_size

INTERRUPTED = 130
json_option = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")


def note(text: str, label: str = "rota") -> None:
    click.echo(f"{label}: {plain(text)}", err=True)


def note_error(error: RotaError) -> None:
    note(error.message)
    if error.hint:
        note(error.hint, label="hint")


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value), indent=2))


def report(result: object, text: str, as_json: bool) -> None:
    """For a command that changes something."""
    if as_json:
        print_json(result)
    else:
        note(text)


def print_table(rows: Iterable[Sequence[object]], *, err: bool = False, hidden: Collection[str] = ()) -> None:
    """`hidden` names columns by their headers."""
    cells = [["-" if cell is None else plain(str(cell)) for cell in row] for row in rows]
    cells = [
        [cell for cell, header in zip(row, cells[0], strict=True) if header not in hidden] for row in cells
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells), err=err)


def moment(at: float | None) -> str | None:
    return None if at is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def duration(seconds: float | None) -> str | None:
    return None if seconds is None else format_duration(seconds)


def size(size_bytes: int | None) -> str | None:
    return None if size_bytes is None else format_size(size_bytes)


def describe_request(request: Resources) -> str:
    gpus = describe_gpus(request.gpus, request.gpu_memory_bytes) if request.wants_gpus else None
    disk = f"{size(request.disk_bytes)} of disk" if request.disk_bytes else None
    parts = [counted(request.cpus, "CPU"), size(request.memory_bytes), gpus, disk]
    said = ", ".join(filter(None, parts))
    if request.node_count > 1:
        said += f" on each of {request.nodes} nodes"
    return ", ".join(filter(None, [said, duration(request.time_s), "preemptible" * request.preemptible]))


def option_rows(options: Mapping[str, object], apart_from: Collection[str] = ()) -> dict[str, str]:
    """Options, or other facts by their JSON keys, as the rows of a table."""
    shown = (name for name in options if name not in apart_from)
    return {name.replace("_", " ").capitalize(): _option_text(options[name]) for name in shown}


def _option_text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        return " ".join(f"{key}={each}" for key, each in value.items())
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def describe_cloud_options(cloud_options: CloudOptions) -> str:
    chosen = (
        f"{cloud}={value}".removeprefix("=")
        for cloud, value in (*cloud_options.images, *cloud_options.instance_types)
    )
    parts = [
        *chosen,
        cloud_options.clouds and f"on {' or '.join(cloud_options.clouds)}",
        cloud_options.network and f"in {cloud_options.network}",
        cloud_options.disk_bytes and f"{size(cloud_options.disk_bytes)} of disk",
        cloud_options.max_price and f"spot up to {cloud_options.max_price:g}",
        cloud_options.keep_alive_s is not None
        and f"kept alive for {format_duration(cloud_options.keep_alive_s)}",
    ]
    return ", ".join(part for part in parts if part)
