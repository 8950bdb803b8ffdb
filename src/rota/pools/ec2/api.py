"""Calls to a cloud with EC2's API through boto3: bounded in time, and with errors that say what is sure."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from rota.errors import RefusedError, UnreachableError
from rota.pools.cloud import calls

Json = dict[str, Any]
_ATTEMPTS, _CONNECT_S, _READ_S = 3, 4, 14  # with the SDK's pauses, just within TIMEOUT_S
_AMAZON = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_THROTTLED = ("RequestLimitExceeded", "Throttling", "ThrottlingException", "RequestThrottled")
# These may come with the status 400. RequestExpired is EC2's answer to session keys that have expired.
OF_THE_KEYS = (
    *("RequestExpired", "ExpiredToken", "ExpiredTokenException", "AuthFailure", "InvalidClientTokenId"),
    *("SignatureDoesNotMatch", "IncompleteSignature", "MissingAuthenticationToken"),
)
_IN_DOUBT = "rota.in_doubt"


class AnsweredError(RefusedError):
    """The cloud has said no, and has done nothing."""

    def __init__(self, cloud_code: str, said: str) -> None:
        super().__init__(f"{cloud_code}: {said}".removesuffix(": "))
        self.cloud_code = cloud_code


@dataclass(repr=False)
class Api:
    endpoint_url: str | None
    region: str | None
    profile: str | None
    keys: tuple[str | None, str | None]
    ca_bundle: str | None
    _client: Any = None

    @property
    def url(self) -> str:
        return str(self._connect().meta.endpoint_url)

    def call(self, operation: str, **parameters: Any) -> Json:
        """A RefusedError means that nothing was done, and an UnreachableError leaves that open."""
        return calls.bounded(lambda: self._call(operation, parameters))

    def pages(self, operation: str, key: str, **parameters: Any) -> list[Json]:
        found: list[Json] = []
        while True:
            reply = self.call(operation, **parameters)
            found += reply.get(key, [])
            if not (token := reply.get("NextToken")):
                return found
            if token == parameters.get("NextToken"):
                raise UnreachableError("the cloud gives the same page of its listing again and again")
            parameters["NextToken"] = token

    def _call(self, operation: str, parameters: Json) -> Json:
        client = self._connect()
        from botocore import exceptions, parsers

        try:
            reply: Json = getattr(client, operation)(**parameters)
        except exceptions.ClientError as error:
            if _is_about_keys(error.response):
                self._client = None  # they may have been replaced by the next call
            raise _failure(error.response) from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
        ) as error:
            raise UnreachableError(f"no answer from the cloud: {error}") from None
        except parsers.ResponseParserError:
            raise UnreachableError(f"{client.meta.endpoint_url} does not answer as EC2 does") from None
        except exceptions.BotoCoreError as error:
            self._client = None
            raise RefusedError(f"cannot ask the cloud: {error}", "check the pool's keys or profile") from None
        return reply

    def _connect(self) -> Any:
        if client := self._client:
            return client
        try:
            import boto3
            from botocore.config import Config
            from botocore.exceptions import BotoCoreError
        except ImportError:
            raise RefusedError("boto3 is not installed on the server", "pip install 'rota[ec2]'") from None
        bundle = calls.existing_file("ca_bundle", self.ca_bundle)
        retries = {"mode": "standard", "total_max_attempts": _ATTEMPTS}
        try:
            session = boto3.Session(*self.keys, region_name=self.region, profile_name=self.profile)
            client = session.client(
                "ec2",
                # A signature needs a region, though most other clouds have only one.
                region_name=session.region_name or (self.endpoint_url and "us-east-1"),
                endpoint_url=self.endpoint_url,
                verify=bundle,
                config=Config(connect_timeout=_CONNECT_S, read_timeout=_READ_S, retries=retries),
            )
        except (BotoCoreError, ValueError) as error:
            hint = "check the pool's region, profile and endpoint_url"
            raise RefusedError(f"cannot ask the cloud: {error}", hint) from None
        client.meta.events.register("response-received.ec2.RunInstances", _note_doubt)
        self._client = client
        return client


def is_amazon(url: str) -> bool:
    return (urlsplit(url).hostname or "").endswith(_AMAZON)


def _note_doubt(context: Json, parsed_response: Json | None, exception: Exception | None, **_: Any) -> None:
    """After each of the SDK's attempts. Once one may have worked, no later refusal is sure."""
    from botocore.exceptions import ConnectTimeoutError, EndpointConnectionError

    if parsed_response is None:
        if not isinstance(exception, ConnectTimeoutError | EndpointConnectionError):
            context[_IN_DOUBT] = True
    elif context.get(_IN_DOUBT):
        parsed_response[_IN_DOUBT] = True
    elif _has_broken(parsed_response):
        context[_IN_DOUBT] = True


def _is_about_keys(reply: Json) -> bool:
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status in (401, 403) or reply.get("Error", {}).get("Code") in OF_THE_KEYS


def _has_broken(reply: Json) -> bool:
    """EC2 also gives a status of 5xx when it lacks capacity or throttles, and then it has done nothing."""
    code = reply.get("Error", {}).get("Code") or ""
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
    return (status >= 500 or status == 408) and "Capacity" not in code and code not in _THROTTLED


def _failure(reply: Json) -> AnsweredError | UnreachableError:
    error = reply.get("Error", {})
    answer = AnsweredError(error.get("Code") or "Unknown", calls.one_line(error.get("Message")))
    if reply.get(_IN_DOUBT) or _has_broken(reply) or answer.cloud_code in _THROTTLED:
        return UnreachableError(answer.message)
    return answer
