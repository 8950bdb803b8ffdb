"""Choosing which of the listed hosts to use, and making those ready for an agent."""

from rota.errors import RotaError
from rota.model.units import counted, format_size
from rota.ssh import profiles
from rota.ssh.installing import Installed, install
from rota.ssh.logins import Logins
from rota.ssh.parallel import each
from rota.ssh.probing import Choice, Facts, probe


def choose_and_install(
    logins: Logins,
    targets: list[str],
    *,
    max_hosts: int | None,
    max_load: float | None,
    min_free_memory_bytes: int | None,
    min_cpus: int = 1,
    with_uv: bool = False,
) -> tuple[list[Choice], dict[str, Installed]]:
    """A choice for each target, in their order, and what is on the hosts used, least loaded first."""
    choices: dict[str, Choice] = {}
    fit: list[Facts] = []
    load_decides = max_load is not None or (max_hosts is not None and max_hosts < len(targets))
    probed = each(lambda target: probe(logins, target, sample=load_decides), targets)
    for target, facts in zip(targets, probed, strict=True):
        if isinstance(facts, RotaError):
            choices[target] = Choice(target, None, False, str(facts))
        elif why := _objection(facts, max_load, min_free_memory_bytes, min_cpus):
            choices[target] = Choice(target, facts, False, why)
        else:
            fit.append(facts)
    fit.sort(key=lambda facts: (round(facts.load, 1), -facts.cpus))  # hundredths are noise

    def prepare(facts: Facts) -> tuple[Installed, profiles.Profile]:
        return install(logins, facts, with_uv=with_uv), profiles.read(logins, facts.target)

    installed: dict[str, Installed] = {}
    wanted = len(fit) if max_hosts is None else max_hosts
    while fit and (short := wanted - len(installed)) > 0:
        taken = fit[:short]
        fit = fit[short:]
        results = each(prepare, taken)
        for facts, result in zip(taken, results, strict=True):
            if isinstance(result, RotaError):
                choices[facts.target] = Choice(facts.target, facts, False, str(result))
            else:
                installed[facts.target], profile = result
                why = "; ".join(filter(None, [_describe(facts), profile.trouble]))
                choices[facts.target] = Choice(facts.target, facts, True, why, profile.variables)
    for facts in fit:
        why = f"not needed: load {facts.load:g}, and the limit is {counted(wanted, 'host')}"
        choices[facts.target] = Choice(facts.target, facts, False, why)

    each(logins.close, [target for target in targets if target not in installed])
    return [choices[target] for target in targets], installed


def _objection(facts: Facts, max_load: float | None, min_free_bytes: int | None, min_cpus: int) -> str | None:
    if facts.system != "Linux":
        return f"it runs {facts.system}, and the agent needs Linux"
    if not facts.has_room:
        return "its /tmp is full or cannot be written to, and the agent keeps its state there"
    if facts.cpus < min_cpus:
        return f"it has {counted(facts.cpus, 'CPU')}, and a task needs {min_cpus:,}"
    if max_load is not None and facts.load > max_load:
        return f"load {facts.load:g} is above {max_load:g}"
    if min_free_bytes is not None and facts.free_memory_bytes < min_free_bytes:
        return f"{format_size(facts.free_memory_bytes)} of memory free, below {format_size(min_free_bytes)}"
    return None


def _describe(facts: Facts) -> str:
    return f"load {facts.load:g} on {counted(facts.cpus, 'CPU')}, {format_size(facts.free_memory_bytes)} free"
