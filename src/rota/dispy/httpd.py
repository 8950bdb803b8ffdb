"""dispy's monitor, which leads to rota's dashboard."""

import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rota.compat.dispy.log import logger
from rota.dispy import config
from rota.errors import DeniedError

__all__ = ["DispyHTTPServer"]


class DispyHTTPServer:
    """Logs a link that signs a browser in. Its own port only sends browsers on, since anyone may reach that."""

    def __init__(
        self,
        cluster: object,
        host: str = "",
        port: int = config.HTTPServerPort,
        poll_sec: float = 10,
        DocumentRoot: str | None = None,
        keyfile: str | None = None,
        certfile: str | None = None,
        show_job_args: bool = True,
    ) -> None:
        from rota.client.api.client import Client  # not above, since nodes import this package

        self._server: ThreadingHTTPServer | None = None
        try:
            self.url = Client().web_link()
        except DeniedError:  # as inside a task
            logger.warning("`rota web` opens the dashboard")
            return
        logger.warning("the dashboard is at %s (the link works once; `rota web` makes another)", self.url)
        dashboard = self.url.partition("/login")[0] + "/#/jobs"

        class Redirect(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                self.send_response(HTTPStatus.FOUND)
                self.send_header("Location", dashboard)
                self.end_headers()

            def log_message(self, format: str, *args: object) -> None:
                """Visits are not the program's output."""

        try:
            self._server = ThreadingHTTPServer((host or "127.0.0.1", port), Redirect)
        except OSError as error:
            logger.warning("port %s does not lead there: %s", port, error.strerror)
        else:
            threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def add_cluster(self, cluster: object) -> None:
        """The dashboard shows every cluster without this."""

    def del_cluster(self, cluster: object) -> None:
        """A closed cluster stays on the dashboard, as a finished job."""

    def shutdown(self, wait: bool = True) -> None:
        """The dashboard itself stays."""
        if server := self._server:
            self._server = None
            server.shutdown()
            server.server_close()
