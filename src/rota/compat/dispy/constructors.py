"""dispy's two constructors, with the keywords of every release.

Those about dispy's own transport (hosts, ports, discovery, secrets and certificates) are taken and ignored,
because the cluster is found as every rota client finds it.
"""

import logging
from typing import Any

from rota.compat.dispy.cluster import Cluster
from rota.compat.dispy.log import logger
from rota.errors import UsageError


class JobCluster(Cluster):
    """Runs `computation`, a function or a program, once for each `submit`. It is one rota job."""

    def __init__(
        self,
        computation: Any,
        nodes: Any = None,
        depends: Any = (),
        job_status: Any = None,
        cluster_status: Any = None,
        host: Any = None,
        dispy_port: int | None = None,
        ext_host: Any = None,
        ip_addr: Any = None,
        ext_ip_addr: Any = None,
        ipv4_udp_multicast: bool = False,
        dest_path: str | None = None,
        loglevel: int = logging.INFO,
        callback: Any = None,
        setup: Any = None,
        cleanup: Any = True,
        ping_interval: float | None = None,
        pulse_interval: float | None = None,
        poll_interval: float | None = None,
        reentrant: bool = False,
        secret: str = "",
        keyfile: str | None = None,
        certfile: str | None = None,
        recover_file: str | None = None,
        *,
        port: int | None = None,
        node_port: int | None = None,
    ) -> None:
        _seconds("ping_interval", ping_interval, 1)
        _seconds("poll_interval", poll_interval, 5)
        _set_level(loglevel)
        super().__init__(
            computation,
            nodes=nodes,
            depends=depends,
            job_status=_newer(job_status, callback),
            cluster_status=cluster_status,
            setup=setup,
            cleanup=cleanup,
            reentrant=reentrant,
            recover_file=recover_file,
            heartbeat_s=_seconds("pulse_interval", pulse_interval, 0.1),
        )


class SharedJobCluster(JobCluster):
    """Every rota cluster is shared, so this adds only `exclusive`: no other job runs while this one does."""

    def __init__(
        self,
        computation: Any,
        nodes: Any = None,
        depends: Any = (),
        job_status: Any = None,
        cluster_status: Any = None,
        host: Any = None,
        dispy_port: int | None = None,
        client_port: int | None = None,
        scheduler_host: str | None = None,
        ext_host: Any = None,
        ip_addr: Any = None,
        ext_ip_addr: Any = None,
        loglevel: int = logging.INFO,
        callback: Any = None,
        setup: Any = None,
        cleanup: Any = True,
        dest_path: str | None = None,
        poll_interval: float | None = None,
        reentrant: bool = False,
        exclusive: bool = False,
        secret: str = "",
        keyfile: str | None = None,
        certfile: str | None = None,
        recover_file: str | None = None,
        *,
        port: int | None = None,
        scheduler_port: int | None = None,
        scheduler_node: str | None = None,
    ) -> None:
        _seconds("poll_interval", poll_interval, 5)
        _set_level(loglevel)
        Cluster.__init__(
            self,
            computation,
            nodes=nodes,
            depends=depends,
            job_status=_newer(job_status, callback),
            cluster_status=cluster_status,
            setup=setup,
            cleanup=cleanup,
            reentrant=reentrant,
            recover_file=recover_file,
            alone=bool(exclusive),
        )


def _newer(job_status: Any, callback: Any) -> Any:
    if callback is not None:
        logger.warning("callback is the old name of job_status%s", ", and is ignored" if job_status else "")
    return job_status or callback


def _set_level(level: Any) -> None:
    try:
        logger.setLevel(logging.INFO if level is None else level)
    except (TypeError, ValueError):
        raise UsageError(f"loglevel must be a level like dispy.logger.DEBUG, not {level!r}") from None


def _seconds(name: str, given: Any, least: float) -> float | None:
    if given is None:
        return None
    try:
        if least <= float(given) <= 1000:
            return float(given)
    except (TypeError, ValueError):
        pass
    raise UsageError(f"{name} must be from {least} to 1000 seconds, not {given!r}")
