"""A job's credential on its submitter's side: the options, and starting the keeper that renews it.

The file's name and the command stay on this machine, under a key that the server holds. So the server can
neither run the command nor choose one for `rota renew` to run.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from rota.client.notices import tell
from rota.client.transport.connection import Connection
from rota.errors import DeniedError, RefusedError, RotaError, UsageError
from rota.host import locks
from rota.host.home import host_name, write_secret
from rota.model.jobs.task_credentials import Source, check_key
from rota.model.options.keywords import CredentialOptions
from rota.model.units import parse_duration
from rota.model.views import JobDetail
from rota.wire.api import Renewal


def source_of(options: Mapping[str, Any]) -> Source | None:
    """The options have been parsed, so a lifetime is in seconds."""
    path = options.get("credential")
    command = options.get("renew")
    lifetime = options.get("credential_lifetime")
    if path is None:
        if command is not None or lifetime is not None:
            raise UsageError("--renew and --credential-lifetime are for a --credential, and there is none")
        return None
    if command is not None and not (isinstance(command, str) and command.strip() and "\0" not in command):
        raise UsageError(f"--renew takes a command for the shell, not {command!r}")
    source = Source(
        os.path.abspath(os.path.expanduser(path)),
        command,
        None if lifetime is None else float(lifetime),  # as it is read back, for the key
        os.getcwd() if command else "/",
    )
    try:
        key_of(source)
    except UnicodeEncodeError:
        raise UsageError("the credential's name or its command is not valid UTF-8") from None
    return source


def key_of(source: Source) -> str:
    return hashlib.sha256(msgspec.json.encode([host_name(), source])).hexdigest()[:32]


def keep(connection: Connection, source: Source) -> None:
    """Call this once the job is on the server, so that a keeper which is just leaving either sees it or is gone."""
    from rota.client.background import credential_keeper

    key = key_of(source)
    try:
        if not locks.is_held(credential_keeper.keeper_lock(connection, key)):
            _remember(source)
            credential_keeper.start(connection, credential_keeper.Orders(source, key))
    except (OSError, RotaError) as error:
        tell(f"nothing will renew {source.path} until `rota renew`: {error}")


def keep_again(connection: Connection, job: JobDetail) -> None:
    if job.credential and not job.state.finished and (source := _recall(job.credential.source)):
        keep(connection, source)


def renew(connection: Connection, job: JobDetail, options: CredentialOptions) -> None:
    from rota.client.background.credential_keeper import keeper_lock
    from rota.host.credential_renewal import Renewer, read_unexpired

    if job.owner != connection.whoami():
        raise DeniedError(f"only {job.owner} can renew the credential of job {job.id}")
    if not job.credential or job.state.finished:
        raise RefusedError(f"job {job.id} has {'finished' if job.credential else 'no credential'}")
    lifetime = options.get("credential_lifetime")
    lifetime_s = None if lifetime is None else parse_duration(lifetime)
    source = source_of({**options, "credential_lifetime": lifetime_s}) or _recall(job.credential.source)
    if not source:
        raise RefusedError(
            f"this machine does not know where the credential of job {job.id} comes from",
            "give --credential, and --renew if it has a command",
        )
    renewer = Renewer(source)
    if source.renew:
        renewer.look()
    credential = renewer.credential if source.renew else read_unexpired(source)
    if not credential or credential.expires_at <= time.time():
        raise RefusedError(f"cannot renew the credential of job {job.id}: {renewer.trouble}")
    if renewer.trouble:
        tell(f"the credential was sent as it is: {renewer.trouble}")
    asked = Renewal(key_of(source), credential, renewer.trouble, job.id)
    connection.request("POST", "/proxies", int, body=asked)
    locks.stop_if_personal(keeper_lock(connection, asked.source))  # the new one has this shell's environment
    keep(connection, source)


def _record(key: str) -> Path:
    import platformdirs

    check_key(key)
    return platformdirs.user_state_path("rota") / ".renewals" / key


def _remember(source: Source) -> None:
    with contextlib.suppress(OSError):  # `rota renew` then asks for the options
        path = _record(key_of(source))
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_secret(path, msgspec.json.encode(source))


def _recall(key: str) -> Source | None:
    try:
        return msgspec.json.decode(_record(key).read_bytes(), type=Source)
    except (OSError, msgspec.DecodeError):
        return None
