"""A saved check: an `.npz` of its facts as JSON, and its arrays."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from moescope.errors import MoescopeError
from moescope.formats.arrays import Stored
from moescope.formats.recording import SMALL_BYTES, blaming, check_version, writing
from moescope.routing.check import LOGITS_WIDTH, OUTPUT_WIDTH, Check, Sketches
from moescope.routing.check_input import MAX_TOKENS, CheckInput
from moescope.routing.model import Model
from moescope.routing.steps import Array

VERSION = 1


@dataclass
class _Version:
    version: int


@dataclass
class _Facts(_Version):
    model: Model
    input: CheckInput
    generated: list[int] | None
    engine: str
    precision: str
    speculative: bool


def write_check(path: Path, check: Check) -> None:
    with writing(path) as file:
        dump_check(file, check)


def dump_check(file: IO[bytes], check: Check) -> None:
    facts = _Facts(VERSION, check.model, check.input, check.generated, check.engine, check.precision, check.speculative)
    arrays: dict[str, Any] = vars(check.sketches) | {"noise": check.noise, "loss": check.loss}
    if 0 <= check.sketches.ids.min() <= check.sketches.ids.max() < 256:
        arrays["ids"] = check.sketches.ids.astype(np.uint8)
    arrays["check"] = np.frombuffer(msgspec.json.encode(facts), np.uint8)
    np.savez_compressed(file, **{name: values for name, values in arrays.items() if values is not None})


def read_check(path: Path) -> Check:
    with blaming(path):
        if path.exists() and not path.is_file():
            raise MoescopeError("not a regular file; give a check that `moescope check -o` saved")
        with path.open("rb") as file:
            is_archive = file.read(2) == b"PK"
        members = set()
        if is_archive:
            with zipfile.ZipFile(path) as archive:
                members = {name.removesuffix(".npy") for name in archive.namelist()}
        if "check" not in members:
            raise MoescopeError("not a saved check; make one with `moescope check -o FILE`")
        facts = _facts(Stored.at(path, "check").whole(SMALL_BYTES).tobytes())
        layers, tokens = len(facts.model.layers), len(facts.input.prompt)

        def array(name: str, dtype: type, *shape: int) -> Array:
            stored = Stored.at(path, name) if name in members else None
            if stored is None or stored.shape != shape or stored.dtype.kind not in "buif":
                raise MoescopeError(f"its `{name}` is missing or damaged; make the check again")
            return stored.whole().astype(dtype)

        sketches = Sketches(
            array("seen", bool, layers, tokens),
            array("logits", np.float16, layers, tokens, LOGITS_WIDTH),
            array("ids", np.int16, layers, tokens, facts.model.top_k),
            array("outputs", np.float16, layers, tokens, OUTPUT_WIDTH) if "outputs" in members else None,
        )
        noise, loss = array("noise", np.float32, layers), None
        if "loss" in members:
            loss = array("loss", np.float32, tokens - 1)
        rest = facts.generated, facts.engine, facts.precision, facts.speculative
        return Check(facts.model, facts.input, sketches, noise, loss, *rest)


def _facts(text: bytes) -> _Facts:
    try:
        check_version(msgspec.json.decode(text, type=_Version).version, VERSION)
        facts = msgspec.json.decode(text, type=_Facts)
    except msgspec.DecodeError as error:
        raise MoescopeError(f"its description is damaged ({error!s:.100}); make the check again") from None
    given = facts.input
    if not given.answer or not 1 < given.list_starts < given.copy_starts < len(given.prompt) - 2 < MAX_TOKENS:
        raise MoescopeError("its input is damaged; make the check again")
    return facts
