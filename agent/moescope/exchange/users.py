"""Whose files each side believes: its own user's, root's, and those of the users that a variable names."""

import os
import stat
from pathlib import Path

AGENT_UID = "MOESCOPE_AGENT_UID"  # for the engine: who else may steer it
ENGINE_UID = "MOESCOPE_ENGINE_UID"  # for the agent: who else may publish to it
ANYONE = "any"  # for a volume that only the two sides can reach, as in a pod


class UntrustedOwner(PermissionError):
    pass


def named_users(*variables: str) -> set[str]:
    return {user for variable in variables for user in os.environ.get(variable, "").replace(",", " ").split()}


def check_owner(what: Path | str, owner: int, *variables: str) -> None:
    """Raises UntrustedOwner, whose message offers the first of `variables`."""
    if owner not in (0, os.geteuid()) and not named_users(*variables) & {str(owner), ANYONE}:
        remedy = f"; remove it, or set {variables[0]}={owner} to trust that user" if variables else "; remove it"
        raise UntrustedOwner(f"{what} belongs to user {owner}{remedy}")


def check_only_agent_writes(path: Path) -> None:
    """For a file that changes what the engine does. Raises OSError."""
    parent = path.parent.lstat()
    check_owner(path.parent, parent.st_uid, AGENT_UID)
    if (parent.st_mode | path.lstat().st_mode) & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {path.parent}; run chmod -R go-w on it")
