"""Options and argument types that several commands share."""

from collections.abc import Callable

import click

from edgesched._text import NAME_RULE, is_account, is_name, quoted
from edgesched_agent.config.escaping import printable
from edgesched_agent.config.exits import errors_in
from edgesched_agent.config.values import as_path


def _or_the_roots(context: click.Context, _: click.Parameter, given: str | None) -> str | None:
    folder = given or context.find_root().params["state_dir"]
    with errors_in("--state-dir"):
        return str(as_path(folder)) if folder else None


state_dir_option = click.option(
    "--state-dir", metavar="DIR", callback=_or_the_roots, help="The local agent's state folder."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
label_option = click.option(
    "--label",
    "labels",
    metavar="K=V",
    multiple=True,
    help="Run only on nodes with this label. May be repeated.",
)
gpu_model_option = click.option(
    "--gpu-model", "device_model", metavar="MODEL", help="Use only GPUs of this model: A100, or 'A100|L4'."
)


def checked(test: Callable[[str], bool], rule: str) -> Callable[[str], str]:
    """A click type for text that must pass a test."""

    def text(given: str) -> str:
        if not test(given):
            raise ValueError(f"{quoted(given)} must be {rule}")
        return given

    return text


# The coordinator says what it does not know. This only keeps out what cannot be sent.
word = checked(lambda text: 0 < len(text) <= 255 and printable(text) == text, "1 to 255 printable characters")
plain_name = checked(is_name, NAME_RULE)
account_name = checked(is_account, f"names joined by '/', each {NAME_RULE}")
