"""Messages that are written for the user."""


class MoescopeError(ValueError):
    """Bad input or an unusable set-up. Commands print the message on one line and exit with status 2."""


def printable(text: object) -> str:
    """Someone's text on one line, with nothing in it that a terminal would obey."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def within(what: str, size: int, limit: int) -> int:
    """Returns `size` if it is from 1 to `limit`. `what` is a plural, such as "layers"."""
    if size > limit:
        raise MoescopeError(f"{size:,} {what} is beyond the limit of {limit:,}")
    if size < 1:
        raise MoescopeError(f"it has no {what}")
    return size
