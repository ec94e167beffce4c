"""A model's record after each change that an operator can ask for."""

from collections.abc import Mapping

from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._spec import limits
from edgesched._spec.models import Model, Version, is_inside
from edgesched._text import NAME_RULE, is_name, quoted, suggestion

VERSIONS_KEPT = 5


def deployed(models: Mapping[str, Model], name: str) -> Model:
    if (model := models.get(name)) is None or not model.versions:
        hint = suggestion(name, (name for name, model in models.items() if model.versions))
        raise TaskError("not_found", f"no model {quoted(name)} is deployed{hint}")
    return model


def with_version(models: Mapping[str, Model], name: str, version: Version) -> Model:
    """Numbers go on rising after a rollback or a removal, so that one never names two versions."""
    if not is_name(name):
        raise TaskError("invalid", f"the model's name {quoted(name)} must be {NAME_RULE}")
    if version.replicas is not None and not 1 <= version.replicas <= limits.REPLICAS:
        raise TaskError("invalid", f"replicas must be from 1 to {limits.REPLICAS}, not {version.replicas}")
    if not 1 <= len(version.files) <= limits.MODEL_FILES or not all(is_inside(f.path) for f in version.files):
        raise TaskError("invalid", f"a model has 1 to {limits.MODEL_FILES:,} files, all within its folder")
    known = models.get(name) or Model(name, (), 0, "")
    if not known.versions and sum(bool(model.versions) for model in models.values()) >= limits.MODELS:
        raise TaskError("too_large", f"the mesh has its limit of {limits.MODELS} models")
    number = known.last_number + 1
    versions = (replace(version, number=number), *known.versions[: VERSIONS_KEPT - 1])
    return Model(name, versions, number, version.token)


def rolled_back(models: Mapping[str, Model], name: str, token: str) -> Model:
    model = deployed(models, name)
    if len(model.versions) < 2:
        raise TaskError("conflict", f"the model {name} has no version before {model.versions[0].number}")
    return replace(model, versions=model.versions[1:], last_change=token)


def removed(models: Mapping[str, Model], name: str, token: str) -> Model:
    return replace(deployed(models, name), versions=(), last_change=token)
