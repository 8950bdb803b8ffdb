"""What an engine is told of a machine that it is to start."""

from collections.abc import Mapping
from typing import NamedTuple

from rota.core import queries
from rota.model.cluster.pools import Machine, PoolSpec
from rota.pools.contract import Boot, Order
from rota.server.service import Service
from rota.store.credentials import Credential
from rota.wire.addresses import encode_token


class _Size(NamedTuple):
    cpus: int
    memory_bytes: int | None
    gpus: int
    gpu_memory_bytes: int | None
    disk_bytes: int | None


def issue(service: Service, spec: PoolSpec, machine: Machine) -> None:
    """Make its token good. Call this within a commit."""
    grant = queries.pool_grant(service.writer.cluster, spec, machine.id, machine.user)
    service.writer.store.credentials.add(
        service.auth.machine_secret(machine), Credential("join", grant, machine.name)
    )


def order(service: Service, spec: PoolSpec, machine: Machine) -> Order:
    assert service.tls_port
    secret = service.auth.machine_secret(machine)
    address = service.tls_port.address(secret)
    boot = None
    if machine.shape:
        kind = machine.shape.type
        memory_bytes = queries.usable_bytes(spec, kind)
        size = _Size(kind.cpus, memory_bytes, kind.gpus, kind.gpu_memory_bytes, machine.shape.disk_bytes)
        owner = None if spec.everyone else machine.user
        boot = Boot(
            machine.shape, owner, memory_bytes, address.endpoints, service.tls_port.certificate, secret
        )
    else:
        size = _Size(spec.cpus, spec.memory_bytes, spec.gpus, spec.gpu_memory_bytes, spec.disk_bytes)
    arguments = _agent_arguments(machine.name, size, spec.labels, service.writer.settings.lost_after_s)
    return Order(
        f"{service.prefix_of(spec.name)}{machine.id}", encode_token("join", address), arguments, boot
    )


def _agent_arguments(name: str, size: _Size, labels: Mapping[str, str], lease_s: float) -> tuple[str, ...]:
    words = [
        "agent",
        "-",
        f"--name={name}",
        f"--cpus={size.cpus}",
        f"--gpus={size.gpus}",
        f"--lease={lease_s:f}s",
    ]
    if size.memory_bytes:
        words.append(f"--mem={size.memory_bytes}B")
    if size.gpus and size.gpu_memory_bytes:
        words.append(f"--gpu-mem={size.gpu_memory_bytes}B")
    if size.disk_bytes:
        words.append(f"--disk={size.disk_bytes}B")
    words += (f"--label={key}={value}".removesuffix("=") for key, value in labels.items())
    return tuple(words)
