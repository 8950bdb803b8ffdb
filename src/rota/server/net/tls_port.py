"""The server's TLS port: its socket, its certificate, and the addresses that others are given."""

import contextlib
import datetime
import hashlib
import ipaddress
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from rota.errors import RefusedError, RotaError, UsageError
from rota.host.home import Home, write_secret
from rota.wire.addresses import Address, join_endpoint, split_endpoint

_MOST_ADDRESSES = 6


@dataclass(frozen=True)
class Options:
    listen: str
    advertise: tuple[str, ...] = ()
    announce: bool = False
    certificate: str | None = None
    key: str | None = None

    def check(self) -> None:
        """What can be told without opening the port."""
        for endpoint in (self.listen, *self.advertise):
            split_endpoint(endpoint)
        if self.certificate:
            _pin(Path(self.certificate), Path(self.key or self.certificate))


class TlsPort:
    def __init__(self, home: Home, options: Options) -> None:
        self.announce = options.announce
        self._host, port = split_endpoint(options.listen)
        self.certificate = Path(options.certificate) if options.certificate else _own_certificate(home)
        self.key = Path(options.key) if options.key else self.certificate
        self.pin = _pin(self.certificate, self.key)
        self.socket = _listen(self._host, port)
        self.port: int = self.socket.getsockname()[1]
        self._advertised = [join_endpoint(*split_endpoint(text, self.port)) for text in options.advertise]

    @property
    def loopback_only(self) -> bool:
        return _is_loopback(self.socket.getsockname()[0]) and not self._advertised

    def hosts(self) -> list[str]:
        """The addresses at which other hosts can reach the port, as they are now."""
        bound = self.socket.getsockname()[0]
        if not ipaddress.ip_address(bound).is_unspecified:
            return [bound]
        import psutil

        families = {socket.AF_INET, self.socket.family}
        entries = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
        found = (ipaddress.ip_address(entry.address) for entry in entries if entry.family in families)
        usable = [ip for ip in found if not ip.is_loopback and not ip.is_link_local]
        usable.sort(key=lambda ip: ip.version)
        return list(map(str, usable[:_MOST_ADDRESSES]))

    def address(self, secret: str) -> Address:
        # The host's own name only as a last resort: Debian makes it 127.0.1.1, and DNS may hang.
        hosts = self.hosts() or [socket.gethostname()]
        endpoints = self._advertised or [join_endpoint(host, self.port) for host in hosts]
        return Address(tuple(endpoints), self.pin, secret, self.announce)


def port_for_pools(home: Home, listen: str | None, advertise: tuple[str, ...]) -> TlsPort:
    """Unless the settings name a port, any free one, and the same again after a restart."""
    host, port = split_endpoint(listen or ":0", 0)
    remembered = home.path / "port"
    if not port and remembered.exists():
        with contextlib.suppress(RotaError):
            return TlsPort(home, Options(join_endpoint(host, int(remembered.read_text())), advertise))
    opened = TlsPort(home, Options(join_endpoint(host, port), advertise))
    write_secret(remembered, b"%d" % opened.port)
    return opened


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def _listen(host: str, port: int) -> socket.socket:
    try:
        if host in ("", "::") and socket.has_dualstack_ipv6():
            return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
        family, _, _, _, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
        is_own_name = host.split(".")[0] == socket.gethostname().split(".")[0] != "localhost"
        if is_own_name and _is_loopback(str(address[0])):
            return _listen("", port)  # whoever names the host means to be reached by others
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RefusedError(f"cannot listen on {join_endpoint(host, port)}: {cause}") from None


def _pin(certificate: Path, key: Path) -> str:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password=lambda: "")
        text = certificate.read_text()
    except (OSError, ValueError) as error:
        hint = "--cert and --key take PEM files, the key without a password"
        raise UsageError(
            f"cannot use the certificate {certificate} with the key {key}: {error}", hint
        ) from None
    first = text[text.index(ssl.PEM_HEADER) : text.index(ssl.PEM_FOOTER)] + ssl.PEM_FOOTER
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(first)).hexdigest()


def _own_certificate(home: Home) -> Path:
    path = home.path / "tls.pem"
    if not path.exists():
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        key = ec.generate_private_key(ec.SECP256R1())
        pem = serialization.Encoding.PEM
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "rota")])
        start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
        end = start + datetime.timedelta(days=36_500)  # tokens pin it, so a new one would lock every node out
        builder = x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), start, end
        )
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        write_secret(path, builder.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    return path
