"""Keeping a cloud from booting what keeps failing there, without stopping it for everyone.

After a failure the image or the shape rests for a time that doubles, and is then tried one machine at a time.
An image that has failed `ban_after` times in a row is banned for `ban_time`.
"""

from rota.core.autoscaler import pools
from rota.core.autoscaler.cloud import instance_types
from rota.core.state.clock import Now
from rota.core.state.cluster import Cluster
from rota.core.state.pools import LivePool, Strikes
from rota.model.cluster.clouds import Ban, Blame, Cloud, Shape
from rota.model.cluster.pools import Machine, Stage
from rota.model.units import counted, format_roughly

MOST_STRIKES = 3


def fail(cluster: Cluster, pool: LivePool, machine: Machine, blame: Blame | None, why: str, now: Now) -> None:
    """`blame` is the cloud's own, if it gave one. Machines that were asked for together fail as one."""
    cloud = pool.record.spec.cloud
    shape = machine.shape
    assert cloud and shape
    if not blame:
        ran = machine.reached in (Stage.BOOTING, Stage.UP)
        # One user's choice of a type or a network must not ban everyone's image.
        blame = Blame.IMAGE if ran and instance_types.is_plain(pool.record, shape) else Blame.SHAPE
        if ran and blame is Blame.SHAPE:
            strike(pool, machine, why, now)
    subject = shape.image if blame is Blame.IMAGE else str(shape)
    last = next((ban for ban in pool.record.bans if ban.subject == subject), None)
    if machine.outdated or (last and machine.created_at < last.failed_at):
        return
    failures = last.failures + 1 if last else 1
    is_banned = blame is Blame.IMAGE and failures >= cloud.ban_after
    until = now.wall + (cloud.ban_s if is_banned else pools.backoff_s(failures))
    others = (ban for ban in pool.record.bans if ban is not last and now.wall < ban.until + cloud.ban_s)
    ban = Ban(machine.pool, blame, subject, failures, now.wall, until, why)
    cluster.change_pool(pool, bans=(*others, ban))


def lift(cluster: Cluster, pool: LivePool, lifted: list[Ban]) -> None:
    if lifted:
        cluster.change_pool(pool, bans=tuple(ban for ban in pool.record.bans if ban not in lifted))


def on(pool: LivePool, shape: Shape | None) -> list[Ban]:
    subjects = (shape.image, str(shape)) if shape and pool.record.bans else ()
    return [ban for ban in pool.record.bans if ban.subject in subjects]


def is_full(cloud: Cloud, ban: Ban, wall: float) -> bool:
    """As against a rest."""
    return ban.blame is Blame.IMAGE and ban.failures >= cloud.ban_after and wall < ban.until


def describe(cloud: Cloud, ban: Ban, wall: float) -> str:
    """To follow the pool's name."""
    left = format_roughly(ban.until - wall)
    times = counted(ban.failures, "time")
    if is_full(cloud, ban, wall):
        return f"has banned the image {ban.subject} for {left} more, as it failed {times}: {ban.why}"
    again = f"tries again in {left}" if wall < ban.until else "is trying again"
    return f"has failed {times} to boot {ban.subject}, and {again}: {ban.why}"


def strike(pool: LivePool, machine: Machine, why: str, now: Now) -> None:
    """The machine has cost money, and never ran the jobs that it was booted for."""
    if work := pool.watches[machine.id].booted_for:
        last = pool.strikes.get(work, Strikes(times=0, at=0, why=""))
        if machine.created_at >= last.at:
            pool.strikes[work] = Strikes(last.times + 1, now.wall, why)
