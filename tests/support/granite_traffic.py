"""Granite's routing on many kinds of text that every Debian machine has, captured once and kept with the rigs."""

import base64
import gettext
import json
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from tests.support.rigs import RIGS
from tests.support.traffic import Stream

PROMPT_TOKENS = 512


def _translations(language):
    """The longer messages of the machine's programs."""
    messages = []
    for name in ("dpkg", "apt", "git", "coreutils", "bash"):
        catalogue = gettext.translation(name, "/usr/share/locale", [language], fallback=True)
        messages += [text for text in getattr(catalogue, "_catalog", {}).values() if len(text) > 60]
    return "\n".join(" ".join(text.split()) for text in messages[1:])


def _logs():
    random = np.random.default_rng(0)
    return "\n".join(
        json.dumps({"time": 1_700_000_000 + 7 * line, "level": str(level), "path": f"/items/{item}", "ms": int(ms)})
        for line, level, item, ms in zip(
            range(999), random.choice(["info", "warn"], 999), *random.integers(999, size=(2, 999)), strict=True
        )
    )


def _source(*names):
    return "".join(Path(sysconfig.get_path("stdlib"), name).read_text()[3000:18000] for name in names)


# The rules were developed on these.
KNOWN = {
    "prose": lambda: "".join(text[:3000] for _, text in sorted(topics.items()) if len(text) > 3500),
    "code": lambda: _source("argparse.py", "heapq.py", "tarfile.py"),
    "licence": lambda: Path("/usr/share/common-licenses/GPL-3").read_text(),
    "chinese": lambda: _translations("zh_CN"),
    "logs": _logs,
    "base64": lambda: base64.b64encode(np.random.default_rng(0).bytes(9000)).decode(),
    "digits": lambda: "".join(map(str, np.random.default_rng(0).integers(10, size=9000))),
    "loop": lambda: "All work and no play makes Jack a dull boy. " * 900,
    "repeated": lambda: " the" * 9000,
}
REPETITIVE = ("digits", "loop", "repeated")
# These were kept aside until the rules were finished.
UNSEEN = {
    language: lambda language=language: _translations(language) for language in ("de", "ru", "ja", "fr", "tr")
} | {
    "c": lambda: "".join(Path("/usr/include", name).read_text() for name in ("elf.h", "stdio.h")),
}


def capture(model, tokenizer, text, tokens):
    from moescope.offline.record import Tracer

    inputs, tracer = tokenizer(text, verbose=False).input_ids[:tokens], Tracer(model, with_loss=False)
    assert len(inputs) == tokens
    parts = [tracer.routes(inputs[at : at + PROMPT_TOKENS]) for at in range(0, tokens, PROMPT_TOKENS)]
    ids, entropy = (np.concatenate([getattr(part, name) for part in parts]) for name in ("ids", "entropy"))
    return Stream(ids.astype(np.int16), tracer.model.experts, entropy, np.array(inputs))


def load_granite():
    import torch
    import transformers

    from tests.support.models import GRANITE

    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16).eval()
    return model, transformers.AutoTokenizer.from_pretrained(GRANITE)


def captured(kinds, tokens=4096):
    """{kind: Stream}. A kind takes about half a minute the first time."""
    streams, granite = {}, None
    for kind, text in kinds.items():
        if not (path := RIGS / "granite-traffic" / f"{kind}-{tokens}.npz").exists():
            granite = granite or load_granite()
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, **vars(capture(*granite, text(), tokens)))
        with np.load(path) as saved:
            streams[kind] = Stream(saved["ids"], int(saved["experts"]), saved["entropy"], saved["inputs"])
    return streams
