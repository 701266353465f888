"""What was changed, by whom and with what outcome: in a file of JSON lines, in the log, and as counts."""

from __future__ import annotations

import json
import logging
import time
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

from moescope.api.control import Author, JournalEntry
from moescope.atomic import replacing

VERSION = 1
KEPT = 1000
OUTCOMES = ("applied", "failed", "rolled_back", "lapsed")  # of changes; other entries only explain

log = logging.getLogger("moescope")


def _line(entry: JournalEntry) -> bytes:
    fields = {name: value for name, value in vars(entry).items() if value or name not in ("by", "reason")}
    return json.dumps({"version": VERSION} | fields).encode() + b"\n"


class Journal:
    def __init__(self, path: Path) -> None:
        self.counts: Counter[tuple[str, ...]] = Counter()  # by model, engine, action and outcome, since the start
        self._path = path
        self._entries: deque[JournalEntry] = deque(maxlen=KEPT)
        self._appended = KEPT  # The first write starts a clean file, in case a crash cut the last line short.
        with suppress(OSError), path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError, KeyError, AttributeError):
                    fields = json.loads(line)
                    if fields.pop("version") == VERSION:
                        self._entries.append(JournalEntry(float(fields.pop("time")), **fields))

    def of(self, labels: tuple[str, ...]) -> list[JournalEntry]:
        """One engine's entries, the newest first."""
        return [entry for entry in reversed(self._entries) if (entry.model, entry.engine) == labels]

    def write(self, labels: tuple[str, ...], action: str, source: str, outcome: str, text: str, author: Author) -> None:
        entry = JournalEntry(
            time.time(), action, source, outcome, text, model=labels[0], engine=labels[1], **vars(author)
        )
        self._entries.append(entry)
        self.counts[*labels, action, outcome] += 1
        level = logging.WARNING if outcome in ("failed", "rolled_back") else logging.INFO
        log.log(
            level,
            "%r: %s %s %s: %r",
            entry.model,
            source,
            action,
            outcome,
            f"{text} ({author})" if str(author) else text,
        )
        try:
            if self._appended >= KEPT:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(self._path) as file:
                    file.writelines(map(_line, self._entries))
                self._appended = 0
            else:
                with self._path.open("ab") as file:
                    file.write(_line(entry))
                self._appended += 1
        except OSError as error:
            self._appended = KEPT
            log.warning("the journal will not survive a restart: %s", error)
