"""The table of `print_status`."""

from rota.compat.dispy.values import ClusterStatus
from rota.model.units import format_size

_HEADINGS = "Node", "CPUs", "Jobs", "Sec/Job", "Node Time Sec", "Sent", "Rcvd"


def render(status: ClusterStatus, wall_s: float) -> str:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for node in status.nodes:
        each_s = node.cpu_time / node.jobs_done if node.jobs_done else 0
        name = node.name if node.name == node.ip_addr else f"{node.ip_addr} ({node.name})"
        figures = str(node.cpus), str(node.jobs_done), f"{each_s:.1f}", f"{node.cpu_time:.1f}"
        rows.append((name, *figures, format_size(node.tx), format_size(node.rx)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [" " + " | ".join(map(str.rjust, row, widths)) for row in rows]
    lines.insert(1, "-" * (len(lines[0]) + 1))
    lines.append("")
    if status.jobs_pending:
        lines.append(f"Jobs pending: {status.jobs_pending}")
    job_s = sum(node.cpu_time for node in status.nodes)
    lines.append(
        f"Total job time: {job_s:.3f} sec, wall time: {wall_s:.3f} sec, speedup: {job_s / wall_s:.3f}"
    )
    return "\n".join(["", *lines, ""])
