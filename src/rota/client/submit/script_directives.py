"""Drafts that heed their scripts' directives. An option that the caller gives wins over the script's."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from rota.client.api import pools
from rota.client.submit import drafts, scripts
from rota.client.submit.drafts import SWEEPS, Draft
from rota.client.submit.lookups import Lookups
from rota.errors import DeniedError, NotFoundError, RefusedError, RotaError, UsageError
from rota.model.jobs import submissions
from rota.model.jobs.arrays import Numbering
from rota.model.jobs.job import After, Condition, JobPolicy
from rota.model.jobs.task_spec import Script
from rota.model.options import grids, kinds
from rota.model.options.keywords import CommandOptions
from rota.model.options.kinds import FilePath
from rota.model.views import JobDetail, JobView

if TYPE_CHECKING:
    from rota.directives.meaning import Meaning
    from rota.directives.options import Said

_MAY_HAVE_DIRECTIVES = re.compile(rb"^[ \t]*#(?:\$|[A-Za-z]{3,7}\b)", re.MULTILINE)
_ALWAYS_PASSED = ("USER", "LOGNAME", "SHELL", "TZ")
_PLAIN_PATH = "/usr/local/bin:/usr/bin:/bin"
_OF_THE_REQUEST = (
    "queue",
    "cpus",
    "nodes",
    "mem",
    "gpus",
    "disk",
    "time",
    "node",
    "exclude",
    "label",
    "after",
)


def draft(
    command: Sequence[FilePath],
    options: CommandOptions,
    typed: "Said | None" = None,
    read: tuple[Script, bytes] | None = None,
    *,
    cluster: Lookups | None = None,
) -> Draft:
    """`typed` is the command line of the scheduler that the option `dialect` names."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    dialect = given.get("dialect")
    if dialect not in (None, *kinds.DIALECT.choices):
        raise UsageError(f"{dialect!r} is no dialect", f"there are {', '.join(kinds.DIALECT.choices)}")
    readers = [name for name in ("script", "each", "params", "stdin") if given.get(name) == "-"]
    if len(readers) > 1:
        raise UsageError(f"standard input cannot hold both the {readers[0]} and --{readers[1]}")
    if "script" in given and not read:
        read = scripts.read_script(os.fspath(given["script"]))
    text = read[1] if read and read[0].interpreter else b""
    if dialect == "none" or not (dialect or _MAY_HAVE_DIRECTIVES.search(text)):
        return drafts.of_command(command, options, read)
    from rota.directives import reading

    facts = cluster or Lookups()
    path = read[0].path if read else os.fspath(command[0]) if command else None

    def kind_of_pool(own: "Said") -> str | None:
        on = given.get("on", own.get("on"))
        return pools.kind_of(pools.parse_on(on), lambda: facts.pools) if on else None

    found = reading.read(text.decode(errors="replace"), path, dialect, typed, kind_of_pool)
    # What a dialect makes of its options depends on the tasks, which any of them may give.
    sweep = next((each for each in (given, found.own.values, found.said.values) if SWEEPS & each.keys()), {})
    meaning = found.settle(given, [], lambda: facts.resources)
    merged = _merged(meaning, given, sweep)
    made = drafts.of_command(() if typed and read else command[: 1 if typed else None], merged, read)
    if sweep or made.command.grid:
        numbers = Numbering(made.command.array).ranges(0, made.submission.total)
        meaning = found.settle(given, numbers, lambda: facts.resources)
    if typed:
        made.change_command(argv=tuple(map(os.fspath, command)), verbatim=True)
    _apply(made, meaning, merged)
    submissions.check(made.submission)
    if "queue" in meaning.options and "queue" not in given and "queue" not in found.own:
        _choose_queue(made, meaning, facts)
    return made


def _choose_queue(made: Draft, meaning: "Meaning", cluster: Lookups) -> None:
    from rota.client.submit import queue_choice

    policy = made.submission.policy
    has_pool = bool(made.on or policy.constraints.pool)
    choice = queue_choice.choose(policy.queue, meaning.places["queue"], cluster, policy, has_pool=has_pool)
    made.change_policy(queue=choice.queue)
    if choice.note:
        meaning.notes.append(choice.note)


def stream_output(made: Draft) -> None:
    """For a caller who watches: only the files that the script names take its output."""
    if (batch_compat := made.command.batch_compat) and made.meaning:
        said = made.meaning.said
        named = {
            stream: getattr(batch_compat, stream) if stream in said else None
            for stream in ("stdout", "stderr")
        }
        made.change_command(
            batch_compat=replace(batch_compat, **named, joined=batch_compat.joined and "stdout" in said)
        )


def awaited(
    made: Draft,
    unfinished: Callable[[], list[JobView]],
    user: Callable[[], str],
    show: Callable[[int], JobDetail],
) -> list[After]:
    """The jobs that its script names. One that has finished, or never was, is no reason to wait."""
    meaning = made.meaning
    if not meaning or not (meaning.after_unfinished or meaning.after_each_unfinished):
        return []
    jobs = unfinished()
    caller = user()
    found = [After(key, Condition.ANY) for key in _named(meaning.after_unfinished, jobs, caller)]
    for key in _named(meaning.after_each_unfinished, jobs, caller):
        # With another step, a Grid Engine task stands for several of that job's. It then waits for them all.
        is_alike = show(key).options.get("array") == made.command.array
        found.append(After(key, Condition.ANY, each=is_alike))
    return found


def _named(wanted: list[str], jobs: list[JobView], caller: str) -> list[int]:
    if not wanted:
        return []
    from rota.directives.meaning import own_name

    ids = {word.partition(".")[0] for word in wanted if submissions.JOB_ID.fullmatch(word)}
    names = re.compile("|".join(fnmatch.translate(own_name(word)) for word in wanted))
    return [job.id for job in jobs if str(job.id) in ids or (job.owner == caller and names.match(job.name))]


@contextlib.contextmanager
def refusals_located(made: Draft, cluster: Lookups) -> Iterator[None]:
    """The server knows nothing of the script, so its refusal gets the lines from here."""
    try:
        yield
    except (NotFoundError, RefusedError) as error:
        places = made.meaning.places if made.meaning and not isinstance(error, DeniedError) else {}
        for option, without, remedy in _suspects(made) if places else ():
            if places.get(option) and _is_cause(error, made.submission.policy, without, cluster):
                hint = "; ".join(filter(None, [error.hint, remedy]))
                raise type(error)(f"{places[option]}: {error.message}", hint) from None
        asking = map(places.get, _OF_THE_REQUEST)
        numbers = sorted({int(place.rpartition(" ")[2]) for place in asking if place and ", line " in place})
        if not numbers:
            raise
        noun = "lines" if len(numbers) > 1 else "line"
        lines = f"the script's request is on {noun} {', '.join(map(str, numbers))}"
        raise type(error)(error.message, "; ".join(filter(None, [error.hint, lines]))) from None


def _suspects(made: Draft) -> Iterator[tuple[str, JobPolicy, str]]:
    """What may be a name from another site: its option, the policy without it, and what to do about it."""
    from rota.directives.site_resources import NOTHING, for_an_admin

    policy = made.submission.policy
    yield "project", replace(policy, project=None), "`rota submit --project` overrules the script"
    for label, resource in made.meaning.label_resources.items() if made.meaning else ():
        others = tuple(each for each in policy.constraints.labels if each != label)
        without = replace(policy, constraints=replace(policy.constraints, labels=others))
        yield (
            "label",
            without,
            f"`rota submit --label` overrules the script, or {for_an_admin(resource, NOTHING)}",
        )


def _is_cause(error: RotaError, policy: JobPolicy, without: JobPolicy, cluster: Lookups) -> bool:
    """Whether the job meets this refusal as it is, and not without."""
    as_it_is, otherwise = (cluster.refusal(replace(each, after=())) for each in (policy, without))
    return str(as_it_is) == str(error) != str(otherwise)


def _merged(meaning: "Meaning", given: dict[str, Any], sweep: dict[str, Any]) -> CommandOptions:
    asked = {name: value for name, value in meaning.options.items() if name not in SWEEPS or name in sweep}
    merged = asked | given
    merged["env"] = asked.get("env", {}) | kinds.VARIABLES.parse(given.get("env", {}))
    if "grid" in asked and "grid" in given:  # a name that is given again replaces the script's
        merged["grid"] = grids.merged(asked["grid"], given["grid"])
    if merged.get("hosts") and meaning.excluded:  # a host that anyone has left out stays out
        merged["exclude"] = [*meaning.excluded, *kinds.texts_of(given.get("exclude", ()))]
    return cast(CommandOptions, merged)


def _apply(made: Draft, meaning: "Meaning", merged: CommandOptions) -> None:
    made.meaning = meaning
    meaning.places = {
        k: place for k, place in meaning.places.items() if merged.get(k) == meaning.options.get(k)
    }
    if not (batch_compat := meaning.batch_compat):
        return
    if (name := merged.get("name")) != meaning.options["name"]:
        batch_compat = replace(batch_compat, name=str(name))
    batch_compat = replace(
        batch_compat,
        at_home=batch_compat.at_home and "cwd" not in merged,
        limits_memory=batch_compat.limits_memory or "mem" not in meaning.places,
        may_requeue=batch_compat.may_requeue or bool(merged.get("rerun")),
    )
    made.change_command(batch_compat=batch_compat)
    spec = made.submission.spec
    constraints = made.submission.policy.constraints
    env = spec.env
    if batch_compat.login:
        env = {name: env[name] for name in _ALWAYS_PASSED if name in env} | {"PATH": _PLAIN_PATH}
    passed = spec.rlimits if meaning.submitters_rlimits is None else meaning.submitters_rlimits
    spec = replace(
        spec,
        env=env | meaning.variables,
        env_overrides=meaning.overrides | spec.env_overrides,
        rlimits={name: limit for name, limit in spec.rlimits.items() if name in passed} | meaning.rlimits,
    )
    made.submission = replace(made.submission, spec=spec)
    made.change_policy(
        constraints=replace(constraints, every_gpu=meaning.every_gpu),
        unlimited=tuple(meaning.unlimited),
        spread=meaning.spread
        and replace(
            meaning.spread,
            memory=meaning.spread.memory and "mem" in meaning.places,
            gpus=meaning.spread.gpus and "gpus" in meaning.places,
        ),
    )
