"""Frames as the agent reads and writes them, with libraries that the hook has to do without."""

import json
from functools import partial
from typing import Any

import msgspec
from isal.isal_zlib import crc32

from moescope.exchange import frames


def _parse(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # It refuses the lone surrogates that a path may hold.
        return json.loads(text)


read_frame = partial(frames.read_frame, crc32=crc32, parse=_parse)
write_frame = partial(frames.write_frame, crc32=crc32)
