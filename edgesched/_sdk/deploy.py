"""Deploys a model from a file on the client's machine."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._protocol.wire import DeployModel
from edgesched._sdk.connection import Connection
from edgesched._sdk.transfers import staged
from edgesched._spec.documents import validation_message
from edgesched._spec.models import ModelFile, Version
from edgesched._spec.onnx_files import external_files, graph_in
from edgesched._spec.schema import new_id
from edgesched._text import quoted
from edgesched._transport.blob_stream import Progress

ModelPath = str | os.PathLike[str]
_PLACES = ("node", "labels", "device_type", "device_model", "device_id")


async def deploy(
    connection: Connection,
    name: str,
    file: ModelPath,
    options: Mapping[str, Any],
    progress: Callable[[int], AbstractContextManager[Progress | None]] = lambda size_bytes: nullcontext(),
) -> dict[str, Any]:
    """Returns a `ModelView`'s fields, once it serves. `options` are the keywords of `Mesh.deploy`.

    `progress` is given the size of the files.
    """
    version = _version(options)
    path, files = await asyncio.to_thread(_files, Path(file))
    request = DeployModel(name, replace(version, files=files))
    paths = {one.digest: path.parent / one.path for one in files[1:]} | {files[0].digest: path}
    with progress(sum({one.digest: one.size_bytes for one in files}.values())) as report:
        async with staged(connection, paths, report):
            return await connection.call_long(request, dict[str, Any])


def _version(options: Mapping[str, Any]) -> Version:
    """With no files yet."""
    needs = dict(options["needs"] or {})
    if unknown := sorted(map(str, needs.keys() - set(_PLACES))):
        raise TaskError("invalid", f"a model's needs may have {', '.join(_PLACES)}, but not {unknown[0]!r}")
    if isinstance(device_type := needs.get("device_type"), str):
        needs["device_type"] = device_type.lower()
    for option in ("pre", "post"):
        if (name := options[option]) is not None and not (isinstance(name, str) and name):
            rule = "the name of a function that agents have (agent --function NAME=module:callable)"
            raise TaskError("invalid", f"{option}: expected {rule}, got {quoted(name)}")
    try:
        return msgspec.convert({**options, "needs": needs, "token": new_id(), "files": ()}, Version)
    except msgspec.ValidationError as error:
        raise TaskError("invalid", validation_message(error, Version, noun="field")) from None


def _files(path: Path) -> tuple[Path, tuple[ModelFile, ...]]:
    """The graph's path, and all the files."""
    try:
        path = graph_in(path) if path.is_dir() else path
        weights = external_files(path)
        # The graph's own name is of no use to a node, and need not be text.
        graph = next(name for n in range(len(weights) + 1) if (name := f"model{n or ''}.onnx") not in weights)
        return path, (_described(graph, path), *(_described(name, path.parent / name) for name in weights))
    except OSError as error:
        raise TaskError("invalid", f"cannot read {error.filename or path}: {error.strerror}") from None


def _described(name: str, path: Path) -> ModelFile:
    with path.open("rb") as file:
        return ModelFile(name, hashlib.file_digest(file, "sha256").hexdigest(), file.tell())
