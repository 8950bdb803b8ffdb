"""`rota web`, `top`, `config` and `db`."""

import os
import sys
from urllib.parse import urlsplit

import click

from rota.cli.printing import json_option, note, print_json, report, size
from rota.client.api.client import Client


@click.command()
@click.argument("job", required=False)
@click.option("--print-url", is_flag=True, help="Print the link, and open no browser.")
def web(job: str | None, print_url: bool) -> None:
    """Open the dashboard, or one job's page, already signed in.

    The link works once, within ten minutes. The addresses that you see afterwards can be shared.
    """
    client = Client()
    target = client.resolve(job) if job else None
    page = f"#/jobs/{target.job}" if target else ""
    if target and target.task is not None:
        page += f"?task={target.task}"
    link = client.web_link() + page
    has_screen = sys.platform != "linux" or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    )
    if not print_url and has_screen and _open(link):
        note(f"opened {link.partition('/login')[0]}")
        return
    click.echo(link)
    if not print_url and link.startswith("http:"):
        port = urlsplit(link).port
        note(f"from another machine, first run: ssh -L {port}:127.0.0.1:{port} {os.uname().nodename}", "hint")


def _open(link: str) -> bool:
    import webbrowser

    return webbrowser.open(link)


@click.command()
@click.option("--once", is_flag=True, help="Print the overview once, as without a terminal.")
@json_option
def top(once: bool, as_json: bool) -> None:
    """Watch the cluster in the terminal.

    The arrow keys choose a running task. Enter shows its output, c cancels it, r requeues it, and q leaves.
    """
    if as_json:
        print_json(Client().overview())
        return
    from rota.cli.cluster import top

    if once or not (sys.stdin.isatty() and sys.stdout.isatty()):
        top.print_once(Client())
    else:
        top.watch(Client())


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def config(context: click.Context, as_json: bool) -> None:
    """Print the server's settings in force, without secrets."""
    if context.invoked_subcommand:
        return
    import tomli_w

    if as_json:
        print_json(Client().settings())
    else:
        click.echo(tomli_w.dumps(Client().settings()), nl=False)


@config.command()
@json_option
def reload(as_json: bool) -> None:
    """Have the server read rota.toml again, as SIGHUP does. If it is wrong, nothing changes."""
    done = Client().reload()
    text = f"changed {', '.join(done.changed)}" if done.changed else "nothing has changed"
    later = f"; {', '.join(done.at_next_start)} will at the server's next start" if done.at_next_start else ""
    report(done, text + later, as_json)


@click.group()
def db() -> None:
    """Back the cluster up, or move it to another database."""


@db.command()
@click.argument("directory", metavar="DIR", type=click.Path())
@json_option
def backup(directory: str, as_json: bool) -> None:
    """Copy the running cluster into a new directory, which can be used as a ROTA_HOME."""
    size_bytes = Client().back_up(directory)
    report(
        {"path": os.path.abspath(directory), "size_bytes": size_bytes},
        f"wrote {size(size_bytes)} to {directory}",
        as_json,
    )


@db.command()
@click.argument("target")
@click.option("--from", "source", metavar="SOURCE", help="[default: this cluster's database]")
@json_option
def copy(target: str, source: str | None, as_json: bool) -> None:
    """Copy a stopped cluster's database into an empty one. Each is a postgresql:// URL, or an SQLite file."""
    from rota.server.ops import databases

    rows, name = databases.copy(target, source)
    using = "; to use it, set `database` in rota.toml to its URL" if "://" in target else ""
    report({"rows": rows}, f"copied {rows:,} rows to {name}{using}", as_json)
