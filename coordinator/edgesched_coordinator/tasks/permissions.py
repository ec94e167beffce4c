"""What a service may ask for."""

from edgesched._errors import TaskError
from edgesched._protocol.records import OPERATOR, Service
from edgesched._spec.task import Task
from edgesched._text import quoted


def account_for(service: Service, task: Task) -> str:
    """The account that the task runs under. Raises TaskError if the service may not submit it."""
    # Build options can define macros and include files, so they are as good as source.
    if (task.source is not None or task.options) and "source" not in service.rights:
        raise TaskError(
            "forbidden",
            f"the service {service.name!r} may not send kernel source or build options; "
            "call a library kernel, or add the service with --allow source",
        )
    if (right := task.traits.right) and right not in service.rights:
        raise TaskError(
            "forbidden",
            f"the service {service.name!r} may not run {task.kind}s; add the service with --allow {right}",
        )
    account = task.account or service.account
    if not service.reaches(account):
        raise TaskError(
            "forbidden",
            f"the service {service.name!r} belongs to the account {service.account!r}, "
            f"and may not charge {quoted(account)}",
        )
    return account


def is_confined(service: str, task: Task) -> bool:
    """Whether the task runs code that a service has sent."""
    return service != OPERATOR and bool(task.source is not None or task.options or task.argv)


def require_operator(service: Service, deed: str) -> None:
    if service.name != OPERATOR:
        raise TaskError(
            "forbidden", f"only the operator may {deed}: run this on a node, with its state folder"
        )
