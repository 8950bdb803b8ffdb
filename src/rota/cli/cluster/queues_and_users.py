"""`rota queues` and `rota users`."""

from typing import Any

import click

from rota.cli.arguments import given, stacked
from rota.cli.printing import duration, json_option, moment, note, print_json, print_table, report, size
from rota.client.api.client import Client
from rota.errors import UsageError
from rota.model.cluster.clouds import format_money
from rota.model.cluster.nodes import name_matches
from rota.model.cluster.queues import Placement, QueuePolicy
from rota.model.cluster.users import NO_LIMITS, Limits
from rota.model.text import listed
from rota.model.units import counted, format_size, parse_duration
from rota.model.views import QueueView, UserView

_name = click.argument("name")
_expires = click.option(
    "--expires", default="365d", metavar="DURATION", show_default=True, help="How long the token lasts."
)
_limit_options = stacked(
    click.option("--max-cpus", metavar="N", help="The most CPUs that a user holds at once."),
    click.option("--max-mem", metavar="SIZE", help="The most memory."),
    click.option("--max-gpus", metavar="N", help="The most GPUs."),
    click.option("--max-jobs", metavar="N", help="The most running jobs."),
    click.option("--ban/--unban", "banned", default=None, help="Refuse new jobs, or take them."),
)
_queue_options = stacked(
    click.option(
        "--nodes",
        multiple=True,
        metavar="NODE",
        help="Its nodes, like 'n*', also those that join later. They stay in their other queues.",
    ),
    click.option(
        "--default", is_flag=True, default=None, help="Take the jobs that name no queue, and new nodes."
    ),
    click.option(
        "--alias", multiple=True, metavar="NAME[,NAME...]", help="Other names that jobs may give it."
    ),
    click.option("--priority", metavar="N", help="On nodes that queues share, a higher one's jobs go first."),
    click.option(
        "--policy", type=click.Choice([p.value for p in QueuePolicy], False), help="Whose turn it is."
    ),
    click.option(
        "--placement",
        type=click.Choice([p.value for p in Placement], False),
        help="Use the least or the most loaded node.",
    ),
    click.option("--default-mem", metavar="SIZE", help="For a job that gives no --mem."),
    click.option("--default-time", metavar="DURATION", help="For a job that gives no --time."),
    click.option(
        "--max-time", metavar="DURATION", help="The longest --time; also the default, if there is no other."
    ),
    click.option(
        "--max-detached", metavar="DURATION", help="Cancel a shell that has been detached this long."
    ),
    click.option(
        "--allow-alone/--no-allow-alone", default=None, help="Let any user's job have the queue to itself."
    ),
    _limit_options,
    click.option("--total-cpus", metavar="N", help="The most CPUs that all its jobs hold together."),
    click.option("--total-mem", metavar="SIZE", help="The most memory for all together."),
    click.option("--total-gpus", metavar="N", help="The most GPUs for all together."),
    click.option("--total-jobs", metavar="N", help="The most running jobs for all together."),
    json_option,
)
_user_options = stacked(
    click.option(
        "--admin/--no-admin", default=None, help="An admin changes queues, users, nodes and any job."
    ),
    click.option("--weight", metavar="N", help="Their share, relative to the usual 1."),
    click.option(
        "--budget", metavar="AMOUNT", help="The most that their cloud machines may cost in a month."
    ),
    click.option("--project", metavar="NAME", help="The project of their jobs that name none."),
    click.option("--queue", help="Set the limits for this queue, not for all queues together."),
    _limit_options,
    json_option,
)


def describe_limits(limits: Limits) -> str:
    amounts = (limits.max_cpus, "CPU"), (limits.max_gpus, "GPU"), (limits.max_jobs, "job")
    parts = [counted(most, noun) for most, noun in amounts if most is not None]
    if limits.max_memory_bytes:
        parts.insert(limits.max_cpus is not None, format_size(limits.max_memory_bytes))
    return ", ".join(parts + ([] if limits.banned is None else ["banned" if limits.banned else "not banned"]))


def _changes(options: dict[str, Any]) -> Any:
    if not given(options).keys() - {"queue"}:
        raise UsageError("there is nothing to set", "--help lists what can be")
    return _limits_only_where_they_differ(given(options))


def _limits_only_where_they_differ(changes: dict[str, Any]) -> Any:
    """Only a user's place in one queue needs to say "not banned", to overrule the queue's ban."""
    return (
        changes | {"banned": None} if changes.get("banned") is False and "queue" not in changes else changes
    )


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def queues(context: click.Context, as_json: bool) -> None:
    """List the queues; the subcommands let admins change them.

    A node may be in several. Jobs that name none go to `default`, or to the one marked with *.
    """
    if context.invoked_subcommand:
        return
    found = Client().queues()
    if as_json:
        print_json(found)
        return
    header = ("NAME", "STATE", "PRIORITY", "POLICY", "NODES", "CPUS", "GPUS", "RUNNING", "WAITING")
    shown = {
        "PRIORITY": any(queue.priority for queue in found),
        "IN ALL": any(queue.total != NO_LIMITS for queue in found),
        "ALIASES": any(queue.aliases for queue in found),
    }
    print_table(
        [(*header, "DEFAULTS", "LONGEST", "EACH USER", "IN ALL", "ALIASES"), *map(_queue_row, found)],
        hidden=[name for name, matters in shown.items() if not matters],
    )


def _queue_row(queue: QueueView) -> tuple[object, ...]:
    held = queue.held
    return (
        *(
            f"{queue.name}*" if queue.is_default else queue.name,
            "closed" if queue.closed else "open",
            queue.priority,
            f"{queue.policy}, {queue.placement}",
            queue.nodes,
        ),
        *(f"{held.cpus}/{queue.cpus}", f"{held.gpus:g}/{queue.gpus}", held.running_jobs, held.waiting_jobs),
        ", ".join(filter(None, [size(queue.default_memory_bytes), duration(queue.default_time_s)])) or None,
        duration(queue.max_time_s),
        describe_limits(queue.limits) or None,
        describe_limits(queue.total) or None,
        ",".join(queue.aliases) or None,
    )


@queues.command("add")
@_name
@_queue_options
def add_queue(name: str, as_json: bool, **options: Any) -> None:
    """Create a queue."""
    queue = Client().add_queue(name, **_limits_only_where_they_differ(given(options)))
    report(queue, f"added queue {name}{_its_nodes(queue)}", as_json)


def _its_nodes(queue: QueueView) -> str:
    patterns = queue.node_patterns
    if not queue.nodes and patterns:
        return f"; no node matches {','.join(patterns[:5])} yet"
    if not queue.nodes:
        return f"; `rota queues set {queue.name} --nodes NODE` gives it nodes"
    said = f", with {counted(queue.nodes, 'node')}"
    own = [node.name for node in Client().nodes() if queue.name in node.queues] if patterns else []
    others = [name for name in own if not any(name_matches(name, pattern) for pattern in patterns)]
    return f"{said}; {listed(others)} too, for want of another queue" if others else said


@queues.command("set")
@_name
@_queue_options
def set_queue(name: str, as_json: bool, **options: Any) -> None:
    """Change a queue. The word none clears a value."""
    queue = Client().set_queue(name, **_changes(options))
    report(queue, f"changed queue {name}{_its_nodes(queue) if options['nodes'] else ''}", as_json)


@queues.command()
@_name
@json_option
def close(name: str, as_json: bool) -> None:
    """Refuse new jobs. Those that the queue has go on."""
    report(Client().set_queue(name, closed=True), f"closed queue {name}", as_json)


@queues.command("open")
@_name
@json_option
def open_(name: str, as_json: bool) -> None:
    """Take new jobs again."""
    report(Client().set_queue(name, closed=False), f"opened queue {name}", as_json)


@queues.command()
@_name
@json_option
def rm(name: str, as_json: bool) -> None:
    """Delete a queue that has no unfinished job, and no node of its own."""
    Client().remove_queue(name)
    report(name, f"deleted queue {name}", as_json)


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def users(context: click.Context, as_json: bool) -> None:
    """List the users; the subcommands change them.

    USAGE is in CPU hours, decayed as fair share sees it. An account on the server's machine needs no adding.
    """
    if context.invoked_subcommand:
        return
    found = Client().users()
    if as_json:
        print_json(found)
        return
    header = ("NAME", "ROLE", "WEIGHT", "USAGE", "CPUS", "GPUS", "RUNNING", "WAITING", "PROJECT", "LIMITS")
    hidden = () if any(user.project for user in found) else ("PROJECT",)
    print_table([header, *map(_user_row, found)], hidden=hidden)


def _user_row(user: UserView) -> tuple[object, ...]:
    held = user.held
    limits = [
        describe_limits(user.limits),
        *(f"in {name}: {describe_limits(own)}" for name, own in user.in_queues.items()),
        user.budget is not None and f"{format_money(user.spent)} spent of {format_money(user.budget)}",
    ]
    return (
        *(user.name, "admin" if user.admin else "user", f"{user.weight:g}", f"{user.usage_cpu_hours:,.2f}"),
        *(held.cpus, f"{held.gpus:g}", held.running_jobs, held.waiting_jobs),
        user.project,
        "; ".join(limit for limit in limits if limit) or None,
    )


@users.command("add")
@_name
@_expires
@_user_options
def add_user(name: str, expires: str, as_json: bool, **options: Any) -> None:
    """Add a user, and print the token for their `rota login`.

    On nodes whose agent is root, their tasks run as the Unix account of this name.
    """
    parse_duration(expires)
    client = Client()
    client.add_user(name, **_limits_only_where_they_differ(given(options)))
    _print_token(client, name, expires, as_json)


@users.command()
@_name
@_expires
@json_option
def token(name: str, expires: str, as_json: bool) -> None:
    """Print another token for a user."""
    _print_token(Client(), name, expires, as_json)


def _print_token(client: Client, name: str, expires: str, as_json: bool) -> None:
    made = client.login_token(expires=expires, user=name)
    if as_json:
        print_json({"user": name, "token": made})
    else:
        click.echo(made)
        note(f"{name} logs in with `rota login TOKEN`; it is shown only now, and lasts for up to {expires}")


@users.command("set")
@_name
@_user_options
def set_user(name: str, as_json: bool, **options: Any) -> None:
    """Change a user's role, weight, budget, project or limits. The word none clears a limit."""
    report(Client().set_user(name, **_changes(options)), f"changed user {name}", as_json)


@users.command()
@click.argument("name", required=False)
@json_option
def tokens(name: str | None, as_json: bool) -> None:
    """List your tokens, or another user's."""
    found = Client().tokens(name)
    if as_json:
        print_json(found)
    elif found:
        rows = ((token.id, token.kind, moment(token.created_at), moment(token.expires_at)) for token in found)
        print_table([("ID", "KIND", "MADE", "EXPIRES"), *rows])
    else:
        note("there are none")


@users.command()
@_name
@click.argument("ids", metavar="[ID]...", nargs=-1)
@json_option
def revoke(name: str, ids: tuple[str, ...], as_json: bool) -> None:
    """Revoke some or all of a user's tokens, and all that were made with them. Their connections close.

    Their jobs and nodes go on, and an account on the server's machine needs no token: see `set --ban`.
    """
    count = Client().revoke(name, ids)
    report({"revoked": count}, f"revoked {counted(count, 'token')} of {name}", as_json)
