"""What an engine is told of a machine that it is to start."""

from rota.core import queries
from rota.model.cluster.pools import Machine, PoolSpec
from rota.pools.contract import Boot, Order
from rota.server.service import Service
from rota.store.credentials import Credential
from rota.wire.addresses import encode_token


def issue(service: Service, spec: PoolSpec, machine: Machine) -> None:
    """Make its token good. Call this within a commit."""
    grant = queries.pool_grant(service.writer.cluster, spec, machine.id, machine.user)
    service.writer.store.credentials.add(
        service.auth.machine_secret(machine), Credential("join", grant, machine.name)
    )


def order(service: Service, spec: PoolSpec, machine: Machine) -> Order:
    assert service.tls_port
    secret = service.auth.machine_secret(machine)
    boot = None
    address = service.tls_port.address(secret)
    cpus = spec.cpus
    memory_bytes = spec.memory_bytes
    gpus = spec.gpus
    gpu_memory_bytes = spec.gpu_memory_bytes
    if shape := machine.shape:
        cpus = shape.type.cpus
        gpus = shape.type.gpus
        gpu_memory_bytes = shape.type.gpu_memory_bytes
        memory_bytes = queries.usable_bytes(spec, shape.type)
        owner = None if spec.everyone else machine.user
        boot = Boot(shape, owner, memory_bytes, address.endpoints, service.tls_port.certificate, secret)
    words = ["agent", "-", f"--name={machine.name}", f"--cpus={cpus}", f"--gpus={gpus}"]
    words.append(f"--lease={service.writer.settings.lost_after_s:f}s")
    sizes = {"mem": memory_bytes, "gpu-mem": gpus and gpu_memory_bytes}
    words += (f"--{name}={size}B" for name, size in sizes.items() if size)
    words += (f"--label={key}={value}".removesuffix("=") for key, value in spec.labels.items())
    return Order(
        f"{service.prefix_of(spec.name)}{machine.id}", encode_token("join", address), tuple(words), boot
    )
