"""Real short-lived certificates and tokens. As a program, it renews $ROTA_CREDENTIAL for so many seconds."""

import base64
import datetime
import json
import os
import sys
import time
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def certificate(*lives_s):
    """Laid out like a proxy: a certificate, its key, and then its issuers. Each has its own life."""
    now, pem = datetime.datetime.now(datetime.UTC), serialization.Encoding.PEM
    keys = [ec.generate_private_key(ec.SECP256R1()) for _ in lives_s]
    names = [x509.Name.from_rfc4514_string(f"CN=link {number}") for number in range(len(keys))]
    parts = []
    for number, life_s in enumerate(lives_s):
        above = min(number + 1, len(keys) - 1)
        builder = x509.CertificateBuilder(
            issuer_name=names[above],
            subject_name=names[number],
            public_key=keys[number].public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=1),
            not_valid_after=now + datetime.timedelta(seconds=life_s),
        )
        parts.append(builder.sign(keys[above], hashes.SHA256()).public_bytes(pem))
    key = keys[0].private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return b"".join([parts[0], key, *parts[1:]])


def token(**claims):
    parts = json.dumps({"alg": "HS256"}).encode(), json.dumps(claims).encode(), os.urandom(32)
    return b".".join(base64.urlsafe_b64encode(part).rstrip(b"=") for part in parts) + b"\n"


def write(path, data, age_s=0):
    """One that was written long ago is near the end of its life, and so is due."""
    partial = Path(f"{path}.new")
    partial.write_bytes(data)
    os.utime(partial, (time.time() - age_s,) * 2)
    return partial.replace(path)


if __name__ == "__main__":
    write(os.environ["ROTA_CREDENTIAL"], certificate(float(sys.argv[1]), 86_400))
