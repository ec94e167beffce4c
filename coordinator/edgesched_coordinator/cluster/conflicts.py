"""Changes of one thing that were made apart: what `status` says of them, and how an operator chooses one."""

from collections.abc import Iterable

from msgspec.structs import replace

from edgesched._errors import TaskError
from edgesched._protocol.kernels import Kernel
from edgesched._protocol.records import Drain, Record, Rules, Service, Value
from edgesched._protocol.views import ChangeView, ConflictView
from edgesched._spec.models import Model
from edgesched._text import quoted, size_text
from edgesched_coordinator.cluster.concurrent import change_id, ended_serials, model_heads


def view_of(value: Value, changes: Iterable[ChangeView] = ()) -> ConflictView:
    kind = str(value.__struct_config__.tag)
    return ConflictView(kind=kind, name=value.name, in_force=_summary(value), changes=list(changes))


def conflict_view(record: Record) -> ConflictView:
    changes = (
        ChangeView(id=change_id(change), node=change.writer, summary=_choice_summary(change.value, value))
        for change, value in zip(record.concurrent, _choices(record), strict=True)
    )
    return view_of(record.value, changes)


def subject_of(view: ConflictView) -> str:
    return {"policy": "policy", "drain": f"node {view.name}"}.get(view.kind, f"{view.kind} {view.name}")


def conflict_warning(view: ConflictView) -> str:
    choices = "; ".join(f"{one.id} from {one.node}, {one.summary}" for one in view.changes)
    return (
        f"the {subject_of(view)} was changed on nodes that were apart, and is now {view.in_force}. "
        f"Choose a change with `edgesched resolve ID`: {choices}"
    )


def chosen(conflicts: Iterable[Record], wanted: str) -> Value:
    """The value to publish, so that the change with this id is in force."""
    for record in conflicts:
        for change, value in zip(record.concurrent, _choices(record), strict=True):
            if change_id(change) != wanted:
                continue
            if isinstance(change.value, Service) and value != change.value:
                problem = f"that credential of {value.name} was revoked for good; choose another change"
                raise TaskError("conflict", problem)
            return value
    raise TaskError(
        "not_found", f"no conflict has the change {quoted(wanted)}; `status` lists those that remain"
    )


def _choices(record: Record) -> list[Value]:
    """What choosing each change would give."""
    values, ended = [change.value for change in record.concurrent], ended_serials(record.concurrent)
    if not isinstance(record.value, Model):
        return [
            replace(one, revoked=one.serial in ended) if isinstance(one, Service) else one for one in values
        ]
    heads, model = model_heads([one for one in values if isinstance(one, Model)])
    return [
        replace(model, versions=(head, *(one for one in model.versions if one != head)) if head else ())
        for head in heads
    ]


def _choice_summary(made: Value, choice: Value) -> str:
    if isinstance(made, Service) and made != choice:
        return f"{_summary(made)}, which another change revoked"
    if isinstance(made, Model) and isinstance(choice, Model) and made.versions[:1] != choice.versions[:1]:
        return f"{_summary(choice)}, which served there as version {made.versions[0].number}"
    return _summary(choice)


def _summary(value: Value) -> str:
    match value:
        case Model(versions=(version, *_)):
            size = size_text(sum(file.size_bytes for file in version.files))
            return f"version {version.number} ({size}, SHA-256 {version.files[0].digest[:8]})"
        case Kernel(variants=(_, *_)):
            return f"the files with SHA-256 {' and '.join(one.digest[:8] for one in value.variants)}"
        case Service(revoked=True):
            return "revoked"
        case Service():
            rights = " and ".join(value.rights) or "no extra rights"
            return f"credential {value.serial[:8]} of account {value.account} with {rights}"
        case Drain(draining=draining):
            return "drained" if draining else "undrained"
        case Rules(policy):
            shares = {name: one.share or one.hours for name, one in policy.accounts.items()}
            accounts = [f"{name}={share:g}" if share else name for name, share in shares.items()]
            return f"one with the accounts {' '.join(accounts[:8])}" if accounts else "one with no accounts"
    return "removed"
