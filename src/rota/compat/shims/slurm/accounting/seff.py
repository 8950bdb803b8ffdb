"""`seff`: how much of its CPUs and memory a job has used."""

from rota.client.api.client import Client
from rota.compat.shims import rows
from rota.compat.shims.rows import Row
from rota.compat.shims.slurm import slurm_fields
from rota.directives.options import Said, Table
from rota.errors import NotFoundError, UsageError


def run(words: list[str]) -> int:
    ids = Table([], gnu=True).parse(words, Said(), mixed=True)
    if not ids:
        raise UsageError("give a job's id")
    client = Client()
    found = []
    for choice in slurm_fields.choices(ids):
        if not (own := rows.of_jobs(client, [choice], finished=True)[0]):
            raise NotFoundError(f"Job not found: {choice.job}", "`sacct` lists your jobs")
        found += own
    print("\n\n".join("\n".join(_lines(row)) for row in found))
    return 0


def _lines(row: Row) -> list[str]:
    request = row.job.request
    state = slurm_fields.state(row)
    lines = [f"Job ID: {slurm_fields.raw_id(row)}"]
    if row.status.array:
        lines.append(f"Array Job ID: {slurm_fields.job_id(row)}")
    lines.append(f"Cluster: {slurm_fields.CLUSTER}")
    lines.append(f"User/Group: {row.job.owner}/{row.group}")
    ending = f" (exit code {(row.attempt and row.attempt.exit_code) or 0})" if row.state.finished else ""
    lines.append(f"State: {state}{ending}")
    if row.cpus == 1:
        lines.append("Cores: 1")
    else:
        lines += [f"Nodes: {request.node_count}", f"Cores per node: {row.cpus_per_node}"]
    if not row.attempt or not row.state.finished:
        return [*lines, f"Efficiency not available for jobs in the {state} state."]
    return lines + _of_cpus(row) + _of_memory(row)


def _of_cpus(row: Row) -> list[str]:
    assert row.attempt
    wall = f"Job Wall-clock time: {slurm_fields.duration(row.wall_s, full=True)}"
    if (used_s := row.attempt.cpu_s) is None:  # as when its node was lost
        return ["CPU Utilized: not measured", wall]
    held_s = row.wall_s * row.cpus
    return [
        f"CPU Utilized: {slurm_fields.duration(used_s, full=True)}",
        f"CPU Efficiency: {_percent(used_s, held_s)} of {slurm_fields.duration(held_s, full=True)} core-walltime",
        wall,
    ]


def _of_memory(row: Row) -> list[str]:
    assert row.attempt
    if (peak_bytes := row.attempt.peak_memory_bytes) is None:
        return ["Memory Utilized: not measured"]
    lines = [f"Memory Utilized: {_size(peak_bytes)}"]
    if asked_bytes := row.job.request.memory_bytes:
        lines.append(f"Memory Efficiency: {_percent(peak_bytes, asked_bytes)} of {_size(asked_bytes)}")
    return lines


def _percent(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.2%}"


def _size(size_bytes: int) -> str:
    power = min(max((size_bytes.bit_length() - 1) // 10, 2), 4)
    return f"{size_bytes / 1024**power:.2f} {'MGT'[power - 2]}B"
