"""The bodies of HTTP requests and replies that are not plain model values."""

from msgspec import Struct

from rota.errors import RefusedError, RotaError, from_code
from rota.model.version import PROTOCOL, VERSION
from rota.model.views import AttemptView, JobView, OutputPiece
from rota.model.work import Script

PREFIX = "/api/v1"
MAX_MESSAGE_BYTES = 32 << 20  # of one WebSocket message


class Problem(Struct, frozen=True, tag=True):
    code: str
    message: str
    hint: str | None = None

    @classmethod
    def of(cls, error: RotaError) -> "Problem":
        return cls(error.code, error.message, error.hint)

    @classmethod
    def of_bug(cls, error: Exception) -> "Problem":
        return cls("bug", f"the server failed: {error!r}", "its log says more")

    def error(self) -> RotaError:
        return from_code(self.code, self.message, self.hint)


class Cancel(Struct, frozen=True):
    task: int | None = None


class Retry(Struct, frozen=True):
    key: str  # made by the client, so that a repeat retries nothing twice
    task: int | None = None
    cancelled: bool = False
    script: Script | None = None


class Down(Struct, frozen=True):
    cancel: bool = False


class WentDown(Struct, frozen=True):
    unfinished_jobs: int
    running_tasks: int
    cancelled_jobs: int


class AttemptPage(Struct, frozen=True):
    attempts: list[AttemptView]
    cursor: str | None  # None after the last page


class OutputPage(Struct, frozen=True):
    pieces: list[OutputPiece]
    cursor: str | None  # None after the last page
    job: JobView


def check_protocol(peer: str, protocol: int) -> None:
    if protocol != PROTOCOL:
        raise RefusedError(
            f"the {peer} speaks protocol {protocol}, but the server is rota {VERSION} and speaks {PROTOCOL}",
            "install the same version of rota on both",
        )
