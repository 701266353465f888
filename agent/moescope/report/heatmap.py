"""The layer x expert heatmap as a PNG with one pixel a cell, which stays small at any size of model."""

from __future__ import annotations

import base64
import struct
import zlib

import numpy as np

from moescope.routing.steps import Array

OCTAVES = 3  # the colours run from an eighth of the mean load to eight times it
COLOURS = ("#1d4e89", "#74a9d4", "#f4f1ea", "#f0a35e", "#b3261e")
UNUSED, UNKNOWN = "#101418", "#9aa3ad"
_SHADES = 253


def heatmap(times_mean: Array) -> str:
    """A `data:` address. times_mean [L, E] is each expert's load over its layer's mean, or NaN."""
    octaves = np.log2(np.nan_to_num(times_mean).clip(2.0**-OCTAVES, 2.0**OCTAVES))
    shade = ((octaves / OCTAVES + 1) / 2 * (_SHADES - 1)).round()
    pixels = np.select([times_mean == 0, np.isnan(times_mean)], [_SHADES, _SHADES + 1], shade).astype(np.uint8)
    stops = np.array([list(bytes.fromhex(colour[1:])) for colour in COLOURS])
    ramp = [np.interp(np.linspace(0, len(stops) - 1, _SHADES), range(len(stops)), channel) for channel in stops.T]
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 3, 0, 0, 0),  # 8 bits into a palette
        b"PLTE": np.transpose(ramp).round().astype(np.uint8).tobytes() + bytes.fromhex(UNUSED[1:] + UNKNOWN[1:]),
        b"IDAT": zlib.compress(np.pad(pixels, ((0, 0), (1, 0))).tobytes()),  # a row starts with its filter, 0 for none
        b"IEND": b"",
    }
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
    return "data:image/png;base64," + base64.b64encode(png).decode()
