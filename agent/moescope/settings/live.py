"""Settings that follow their files while the agent runs."""

import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moescope.errors import MoescopeError
from moescope.formats.recording import blaming, read_text
from moescope.settings.agent import Settings, checked_token
from moescope.settings.files import at_home
from moescope.settings.sources import load_settings, valid_settings

_SETTLE_SECONDS = 0.25  # for a program that writes a file in place to finish it
_TAKE_A_RESTART = ("dir", "listen", "state_dir")

log = logging.getLogger("moescope")


class LiveSettings:
    """Call it for the current settings. A change is taken up whole, or else not at all and shown in `problem`."""

    def __init__(self, flags: Mapping[str, Any], config: Path | None = None, *, keep_going: bool = False) -> None:
        """With `keep_going`, bad settings give way to the defaults, and a missing file counts as an empty one."""
        self.problem: str | None = None
        self.token: str | None = None
        self._flags, self._config, self._keep_going = flags, config and at_home(config), keep_going
        self._current = valid_settings(flags)
        self._had_settings = bool(config_text := _contents(self._config))
        try:
            self._current = load_settings(flags, self._unless_missing(self._config))
            self.token = self._read_token(self._current)
        except MoescopeError as error:
            if not keep_going:
                raise
            self._complain(error)
        self._seen = config_text, _contents(self._current.token_file)

    def __call__(self) -> Settings:
        return self._current

    def refresh(self) -> None:
        """Takes up changes to the config file and the token file. It may wait for a moment, so hold no lock."""
        if (contents := self._contents()) != self._seen:
            time.sleep(_SETTLE_SECONDS)
            if self._contents() != contents:
                return
        elif not self.problem:  # A problem may lie in a file that only the refused config names.
            return
        self._seen = contents
        try:
            # An editor, a redirection or a full disk leaves it so, and the defaults would unfreeze the controller.
            if self._had_settings and not contents[0]:
                raise MoescopeError(f"{self._config} is empty or missing; write {{}} in it to have the defaults")
            settings = load_settings(self._flags, self._unless_missing(self._config))
            settings = settings.model_copy(update={name: getattr(self._current, name) for name in _TAKE_A_RESTART})
            self._current, self.token, self.problem = settings, self._read_token(settings), None
            self._had_settings = bool(contents[0])
        except MoescopeError as error:
            self._complain(error)

    def _read_token(self, settings: Settings) -> str | None:
        if settings.token:
            return settings.token.get_secret_value()
        # A Secret may come and go, but a new name for a file that is not there is a mistake.
        path = settings.token_file
        if (path := self._unless_missing(path) if path == self._current.token_file else path) is None:
            return None
        with blaming(path):
            return checked_token(text) if (text := read_text(path).strip()) else None

    def _contents(self) -> tuple[bytes | None, bytes | None]:
        return _contents(self._config), _contents(self._current.token_file)

    def _unless_missing(self, path: Path | None) -> Path | None:
        return None if self._keep_going and path and not os.path.exists(path) else path

    def _complain(self, error: MoescopeError) -> None:
        if str(error) != self.problem:
            log.warning("%s", error)
        self.problem = str(error)


def _contents(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes().strip() if path else None
    except OSError:
        return None
