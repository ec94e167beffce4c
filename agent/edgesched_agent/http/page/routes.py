"""Serves the page. Its files hold nothing of the mesh, so only the figures need a login."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import PurePath

import msgspec
from aiohttp import web

from edgesched._errors import TaskError
from edgesched_agent.http.logins import Logins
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
        try:
            await self._logins.caller(request)
        except TaskError:
            return self._file("index.html", 401, _CHALLENGE)
        return self._file("index.html")

    async def _asset(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) not in self._files:
            raise web.HTTPNotFound
        return self._file(name)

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
