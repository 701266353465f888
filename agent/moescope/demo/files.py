"""The demo's prompts, and what was recorded of Granite on them."""

from pathlib import Path

from moescope.demo.fault import Kind

_HERE = Path(__file__).parent
PROMPTS = _HERE / "prompts.jsonl"
HEALTHY_TRACE = _HERE / "granite.npz"
BROKEN_EXPERT_TRACE = _HERE / "granite-expert.npz"


def check_file(kind: Kind | None) -> Path:
    return _HERE / f"check-{kind or 'healthy'}.npz"
