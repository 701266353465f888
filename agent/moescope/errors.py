"""The one error whose message is written for the user."""


class MoescopeError(ValueError):
    """Bad input or an unusable set-up. Commands print the message on one line and exit with status 2."""
