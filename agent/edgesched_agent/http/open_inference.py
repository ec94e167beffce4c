"""The routes under /v2: the Open Inference Protocol, and the parts of Triton's that its clients expect."""

import msgspec
from aiohttp import web

from edgesched import __version__
from edgesched._errors import TaskError
from edgesched._routing.request import Answer, Request, now_ms
from edgesched._routing.router import Router
from edgesched._spec.limits import KIB, MIB
from edgesched._spec.models import Model, Version
from edgesched._text import quoted, suggestion
from edgesched_agent.http.bodies import Bodies, compress, wanted_coding
from edgesched_agent.http.infer_reply import write_reply
from edgesched_agent.http.infer_request import JSON_LENGTH, Asked, json_size, parse_request
from edgesched_agent.http.logins import Logins
from edgesched_agent.http.metadata import model_config, model_metadata
from edgesched_agent.http.server import json_reply
from edgesched_agent.node.task_parsing import QUICK_BYTES
from edgesched_agent.node.uplink import Uplink
from edgesched_coordinator.cluster.registry import Registry

_QUICK_BINARY_BYTES = 4 * MIB  # which is only copied
_QUICK_OUTPUT_BYTES = 32 * KIB  # which is written as text, or compressed
_NO_STATISTICS = "the statistics extension is not supported; see `edgesched model list`"
_UNSUPPORTED = {
    "/v2/{kind:system|cuda}sharedmemory/{rest:.*}": "shared memory is not supported; use the body",
    "/v2/repository/models/{rest:.*}": "loading and unloading are not supported; see `edgesched model`",
    "/v2/models/{rest:.+}/stats": _NO_STATISTICS,
}


class _IndexRequest(msgspec.Struct):
    ready: bool = False


class OpenInference:
    def __init__(self, registry: Registry, uplink: Uplink, router: Router, logins: Logins) -> None:
        self._registry = registry
        self._uplink = uplink
        self._router = router
        self._logins = logins
        self._bodies = Bodies()

    def routes(self) -> list[web.RouteDef]:
        routes = [
            web.get("/v2", self._server),
            web.get("/v2/", self._server),
            web.get("/v2/health/live", self._live),
            web.get("/v2/health/ready", self._ready),
            web.post("/v2/repository/index", self._index),
        ]
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            routes += [
                web.post(f"{model}/infer", self._infer),
                web.get(f"{model}/ready", self._model_ready),
                web.get(f"{model}/config", self._config),
                web.get(model, self._metadata),
            ]
        return routes + [_refused(path, reason) for path, reason in _UNSUPPORTED.items()]

    async def _live(self, request: web.Request) -> web.Response:
        return json_reply({"live": True})

    async def _ready(self, request: web.Request) -> web.Response:
        models = self._models()
        ready = (
            all(self._router.routes.has_replica(model.name) for model in models)
            if models
            else self._uplink.joined.is_set()
        )
        return json_reply({"live": True, "ready": ready}, 200 if ready else 503)

    async def _model_ready(self, request: web.Request) -> web.Response:
        name, _ = self._find(request, hint=False)
        ready = self._router.routes.has_replica(name)
        return json_reply({"name": name, "ready": ready}, 200 if ready else 503)

    async def _server(self, request: web.Request) -> web.Response:
        await self._logins.caller(request)
        extensions = ["binary_tensor_data", "model_configuration"]
        return json_reply({"name": "edgesched", "version": __version__, "extensions": extensions})

    async def _metadata(self, request: web.Request) -> web.Response:
        await self._logins.caller(request)
        if request.path == "/v2/models/stats" and not self._registry.value(Model, "stats"):
            raise web.HTTPBadRequest(text=_NO_STATISTICS)
        return json_reply(model_metadata(*self._find(request)))

    async def _config(self, request: web.Request) -> web.Response:
        await self._logins.caller(request)
        return json_reply(model_config(*self._find(request)))

    async def _index(self, request: web.Request) -> web.Response:
        await self._logins.caller(request)
        with self._bodies.room() as hold:
            body = await self._bodies.read(request, hold)
        try:
            asked = msgspec.json.decode(body[:QUICK_BYTES].strip() or b"{}", type=_IndexRequest)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise TaskError("invalid", 'the body must be empty, or such as {"ready": true}') from None
        index = []
        for model in self._models():
            row = {"name": model.name, "version": str(model.versions[0].number)}
            if self._router.routes.has_replica(model.name):
                index.append(row | {"state": "READY"})
            elif not asked.ready:
                index.append(row | {"state": "UNAVAILABLE", "reason": "no replica is ready"})
        return json_reply(index)

    async def _infer(self, request: web.Request) -> web.Response:
        arrived_ms = now_ms()
        service = await self._logins.caller(request)
        name, version = self._find(request)
        with self._router.outcomes.counting(name), self._bodies.room() as hold:
            asked = await self._parse(request, await self._bodies.read(request, hold))
            routed = Request(
                name,
                asked.inputs,
                outputs=tuple(asked.outputs),
                deadline_ms=asked.deadline_ms,
                service=service.name,
                version=version.number if "version" in request.match_info else None,
            )
            return await self._reply(request, name, asked, await self._router.infer(routed, arrived_ms))

    async def _parse(self, request: web.Request, body: bytes) -> Asked:
        json_bytes = json_size(request.headers.get(JSON_LENGTH), len(body))
        # Binary strings are counted one by one, so only numbers are as quick as a copy.
        quick = len(body) <= QUICK_BYTES or (
            json_bytes <= QUICK_BYTES
            and len(body) <= _QUICK_BINARY_BYTES
            and b"BYTES" not in body[:json_bytes].upper()
        )
        return await self._bodies.work(quick, lambda: parse_request(body, json_bytes))

    async def _reply(self, request: web.Request, name: str, asked: Asked, answer: Answer) -> web.Response:
        coding = wanted_coding(request.headers.get("Accept-Encoding", ""))

        def write() -> tuple[bytes, int | None]:
            body, json_bytes = write_reply(name, answer.version, asked, answer.outputs)
            return compress(body, coding) if coding else body, json_bytes

        effort = 0.0
        for tensor in answer.outputs:
            copied = asked.outputs.get(tensor.name, asked.binary) and not coding
            effort += len(tensor.data) / (_QUICK_BINARY_BYTES if copied else _QUICK_OUTPUT_BYTES)
        body, json_bytes = await self._bodies.work(effort <= 1, write)
        headers = {"Content-Type": "application/json"}
        if json_bytes is not None:
            headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(json_bytes)}
        if coding:
            headers["Content-Encoding"] = coding
        return web.Response(body=body, headers=headers)

    def _models(self) -> list[Model]:
        return sorted(
            (model for model in self._registry.values(Model) if model.versions), key=lambda m: m.name
        )

    def _find(self, request: web.Request, hint: bool = True) -> tuple[str, Version]:
        """The model that the path names. A `hint` names the others, so it is not for strangers."""
        name = request.match_info["model"]
        model = self._registry.value(Model, name)
        if model is None or not model.versions:
            others = [known.name for known in self._models()] if hint else []
            problem = f"there is no model {quoted(name)}{suggestion(name, others)}"
            raise self._logins.unless_early(TaskError("not_found", problem))
        version, wanted = model.versions[0], request.match_info.get("version")
        if wanted not in (None, str(version.number)):
            problem = f"{name!r} serves version {version.number}, not {quoted(wanted)}"
            raise self._logins.unless_early(TaskError("not_found", problem))
        return name, version


def _refused(path: str, reason: str) -> web.RouteDef:
    async def refuse(request: web.Request) -> web.Response:
        raise web.HTTPBadRequest(text=reason)

    return web.route("*", path, refuse)
