"""Calls to OpenStack through openstacksdk: bounded in time, and with errors that say what is sure.

The SDK renews an expired token by itself. After any failure the settings are read again, since a password, a role
or an endpoint may have changed.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from rota.errors import RefusedError, RotaError, UnreachableError
from rota.pools.cloud import calls

T = TypeVar("T")
Json = dict[str, Any]
Connection = Any  # the SDK's
_MICROVERSION = "2.67"  # of Stein
_TIMEOUT_S = 45  # for one request
_CHECK = "check the pool's cloud in clouds.yaml, or its auth"


class AnsweredError(RefusedError):
    """A service has said no, and has done nothing."""

    def __init__(self, status: int, said: str) -> None:
        super().__init__(said)
        self.status = status


@dataclass(repr=False)
class Api:
    cloud: str | None
    clouds_file: str | None
    auth: dict[str, str]
    region: str | None
    ca_bundle: str | None
    _connection: Connection = None

    def call(self, ask: Callable[[Connection], T]) -> T:
        """A RefusedError means that nothing was done, and an UnreachableError leaves that open."""
        try:
            return calls.bounded(lambda: self._call(ask))
        except RotaError:
            self._connection = None
            raise

    def read(self, path: str, query: Json | None = None) -> Json:
        """From Nova, as it is sent. The SDK's objects take 3 ms a server, which would hold up the scheduler."""

        def get(cloud: Connection) -> Json:
            from openstack.exceptions import raise_from_response

            raise_from_response(reply := cloud.compute.get(path, params=query, microversion=_MICROVERSION))
            return dict(reply.json())

        return self.call(get)

    def servers(self, query: Json) -> list[Json]:
        found: list[Json] = []
        while True:
            page = self.read("/servers/detail", query)
            found += page["servers"]
            if not page.get("servers_links"):
                return found
            query = query | {"marker": found[-1]["id"]}

    def _call(self, ask: Callable[[Connection], T]) -> T:
        connection = self._connection = self._connection or self._connect()
        from keystoneauth1 import exceptions as keystone
        from openstack import exceptions as sdk

        try:
            return ask(connection)
        except sdk.HttpException as error:
            raise _failure(error.status_code or 404, error.details or error.message) from None
        except sdk.DuplicateResource as error:
            raise AnsweredError(409, f"{error.message.rstrip('.')}; give its id") from None
        except keystone.HttpError as error:
            raise _failure(error.http_status, error.message, at_login=True) from None
        except (keystone.ConnectionError, keystone.DiscoveryFailure, keystone.InvalidResponse) as error:
            raise UnreachableError(f"no answer from the cloud: {calls.one_line(str(error))}") from None
        except (sdk.NotSupported, sdk.ServiceDiscoveryException) as error:  # as when a service is down
            raise UnreachableError(f"a service of the cloud does not answer: {error.message}") from None
        except (keystone.ClientException, sdk.SDKException) as error:
            raise RefusedError(f"cannot ask the cloud: {calls.one_line(str(error))}", _CHECK) from None
        except ValueError:  # which is no JSON, such as a proxy's page
            raise UnreachableError("the cloud does not answer as OpenStack does") from None

    def _connect(self) -> Connection:
        try:
            import openstack
            from keystoneauth1.exceptions import ClientException
        except ImportError:
            hint = "pip install 'rota[openstack]'"
            raise RefusedError("openstacksdk is not installed on the server", hint) from None
        settings = {
            "region_name": self.region or "",
            "cacert": calls.existing_file("ca_bundle", self.ca_bundle),
            "api_timeout": _TIMEOUT_S,
            # The SDK must never repeat a launch, whatever clouds.yaml says.
            "compute_connect_retries": 0,
            "compute_status_code_retries": 0,
        }
        try:
            if self.auth:
                config = openstack.config.OpenStackConfig(load_yaml_config=False, load_envvars=False)
                region = config.get_one(auth=dict(self.auth), **settings)
            else:
                region = self._read_files().get_one(self.cloud, **settings)
        except (ClientException, openstack.exceptions.SDKException) as error:
            raise RefusedError(f"cannot ask the cloud: {calls.one_line(str(error))}", _CHECK) from None
        except (AttributeError, KeyError, TypeError, ValueError):
            raise RefusedError("clouds.yaml is not laid out as OpenStack's tools expect", _CHECK) from None
        return openstack.connection.Connection(config=region)

    def _read_files(self) -> Any:
        from openstack.config import loader

        if given := calls.existing_file("clouds_file", self.clouds_file):
            files, secure_files = [given], [os.path.join(os.path.dirname(given), "secure.yaml")]
        else:
            files = [os.environ.get("OS_CLIENT_CONFIG_FILE", ""), *loader.CONFIG_FILES]
            secure_files = [os.environ.get("OS_CLIENT_SECURE_FILE", ""), *loader.SECURE_FILES]
        for paths in (files, secure_files):
            if path := next(filter(os.path.exists, paths), None):
                _check_yaml(path)
        config = loader.OpenStackConfig(files, secure_files=secure_files, load_envvars=not given)
        self._check_choice(config)
        return config

    def _check_choice(self, config: Any) -> None:
        names = [name for name in config.get_cloud_names() if name != "defaults"]
        if not names:
            where = config.config_filename or "the server's account"
            hint = "save your project's clouds.yaml in ~/.config/openstack, or name it in clouds_file"
            raise RefusedError(f"{where} has no OpenStack cloud set up", hint)
        if (self.cloud or config.default_cloud) not in names:
            raise RefusedError(
                f"{config.config_filename or 'the environment'} has {', '.join(map(str, names[:20]))}",
                "set the pool's cloud to one of them",
            )


def _check_yaml(path: str) -> None:
    """The SDK would log the faulty line, which may hold a password, and go on to another file."""
    import yaml

    try:
        with open(path) as file:
            yaml.safe_load(file)
    except OSError as error:
        raise RefusedError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        hint = "indent with spaces, and put a password in quotes"
        raise RefusedError(f"{path} is not valid YAML at line {line}", hint) from None
    except (yaml.YAMLError, ValueError):
        raise RefusedError(f"{path} is not YAML in UTF-8", "the server's locale must be UTF-8 too") from None


def _failure(status: int, said: str, *, at_login: bool = False) -> RotaError:
    said = calls.one_line(said)
    if status >= 500 or status in (408, 429):
        return UnreachableError(f"the cloud answers with status {status}: {said}")
    if status == 401 or at_login:
        return RefusedError(f"the cloud refuses the pool's credentials: {said}", _CHECK)
    return AnsweredError(status, said)
