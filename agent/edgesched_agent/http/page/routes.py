"""Serves the page. Its files hold nothing of the mesh, so only the figures need a login."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import PurePath

import msgspec
from aiohttp import web

from edgesched._errors import TaskError
from edgesched._security.local_names import ANY_NODE, WHICH_VERIFY, is_local
from edgesched._transport.addresses import join_address, split_address
from edgesched_agent.http.logins import Logins, exposed_client
from edgesched_agent.http.overviews import Overviews

_FILTER_CHARACTERS = 256
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
# To a challenge for Basic, a browser would put a dialog of its own in front of the page.
_CHALLENGE = _HEADERS | {"WWW-Authenticate": "Bearer"}


class Page:
    def __init__(self, logins: Logins, overviews: Overviews) -> None:
        self._logins = logins
        self._overviews = overviews
        self._files = {
            file.name: file.read_bytes()
            for file in files("edgesched_agent.http.page").joinpath("static").iterdir()
        }

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._index),
            web.get("/page/overview", self._overview),
            web.get("/page/{name}", self._asset),
        ]

    async def _index(self, request: web.Request) -> web.Response:
        """The same either way: with no login it shows its form."""
        if exposed_client(request):
            if "Authorization" in request.headers:
                await self._logins.caller(request)  # so that a refusal is told, and shown in `status`
            return _to_https(request)
        try:
            await self._logins.caller(request)
        except TaskError:
            return self._file("index.html", 401, _CHALLENGE)
        return self._file("index.html")

    async def _asset(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) not in self._files:
            raise web.HTTPNotFound
        return _to_https(request) if exposed_client(request) else self._file(name)

    async def _overview(self, request: web.Request) -> web.Response:
        try:
            viewer = await self._logins.caller(request)
        except TaskError as error:
            if error.code != "forbidden":
                raise
            return web.json_response({"error": str(error)}, status=401, headers=_CHALLENGE)
        words = request.query.get("filter", "")[:_FILTER_CHARACTERS]
        body = msgspec.json.encode(await self._overviews.get(viewer, words))
        return web.Response(body=body, content_type="application/json", headers=_HEADERS)

    def _file(self, name: str, status: int = 200, headers: Mapping[str, str] = _HEADERS) -> web.Response:
        kind = _TYPES[PurePath(name).suffix]
        return web.Response(
            body=self._files[name], status=status, content_type=kind, charset="utf-8", headers=headers
        )


def _to_https(request: web.Request) -> web.Response:
    """The page's form is never served where what is typed into it would cross a network in the clear."""
    try:
        host, port = split_address(request.headers.get("Host", ""), 80)
    except ValueError:
        raise TaskError("invalid", "the Host header is malformed; open this page with https://") from None
    if not is_local(host):  # a browser would show only that it cannot trust the site
        way = f"For a browser, put that name in the hosts file and open https://{ANY_NODE}:{port}/"
        text = f"Open this page with https://, trusting what `edgesched ca` prints.\n{WHICH_VERIFY}\n{way}\n"
        return web.Response(status=403, text=text, headers=_HEADERS)
    url = f"https://{join_address(host, port)}/"
    return web.Response(status=307, text=f"Open {url}\n", headers=_HEADERS | {"Location": url})
