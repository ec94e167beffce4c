"""The join token, from the state folder of an agent that may be stopped."""

from pathlib import Path

from edgesched._errors import Unreachable
from edgesched._security.token import Token, parse_token
from edgesched._state_dir import IDENTITY_FILE, Identity, StateError, read_state


def read_identity(state_dir: Path) -> Identity:
    identity = read_state(state_dir / IDENTITY_FILE, Identity)
    if identity is None:
        raise Unreachable(
            f"no agent has run with the state folder {state_dir}. "
            "Start one with `edgesched agent`, or name its folder with --state-dir"
        )
    return identity


def read_token(state_dir: Path) -> Token:
    identity = read_identity(state_dir)
    try:
        return parse_token(identity.token)
    except ValueError as error:
        raise StateError(f"{state_dir / IDENTITY_FILE} is damaged: {error}") from None
