"""The report as plain data: what `--json` prints, and all that the other forms show. Unknown values are left out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from moescope.api.health import SEVERITIES
from moescope.errors import MoescopeError, printable
from moescope.formats import Recording, open_routing
from moescope.formats.recording import blaming
from moescope.formats.trace import Trace
from moescope.health.baseline import Baseline
from moescope.health.verdict import Verdict, numbers
from moescope.report.advice import for_a_file
from moescope.report.compare import comparison, drift_of_the_model, rerouted_beyond_rounding
from moescope.report.course import Course
from moescope.report.episodes import MAX_EPISODES
from moescope.report.perplexity import Perplexity, harm, perplexity
from moescope.report.scan import CAPACITY_FACTORS, JOINED_WINDOWS, Scan, ScanOptions, scan
from moescope.routing import measures
from moescope.routing.steps import Array
from moescope_rebalance.placement import plan

VERSION = 1
USUAL_DEVICES = (2, 4, 8, 16, 32)
_SHOWN_DEVICES = 3

Document = dict[str, Any]


@dataclass(frozen=True)
class Report:
    """The document, and what only the page draws."""

    document: Document
    before: Array | None  # [L, E] the baseline's counts
    course: Course | None


def report(
    path: Path,
    options: ScanOptions,
    baseline: Path | None = None,
    *,
    experts: int | None = None,
    top_k: int | None = None,
) -> Report:
    run = open_routing(path, experts=experts, top_k=top_k)
    other = pinned = before = None
    if baseline:
        other = open_routing(baseline, experts=experts, top_k=top_k)
        run, other = _completed(path, run, other), _completed(baseline, other, run)
        with blaming(baseline):
            pinned = Baseline.of(other, run.model)
        before = pinned.tally
        if isinstance(run, Trace) and isinstance(other, Trace) and not pinned.foreign_to(run.model):
            run = replace(run, earlier=other)
    model = run.model
    if options.devices and options.devices > model.experts:
        raise MoescopeError(f"--devices is {options.devices}, but the model has only {model.experts} experts")
    found = scan(run, options, pinned)
    tally, knows_k = found.tally, "top_k" not in run.assumed
    if not tally.counts.any():
        raise MoescopeError(printable(f"{path}: it holds no route; record while the model has traffic"))
    columns = dict(vars(measures.Measures.of(tally, model.top_k)))
    if not knows_k:
        del columns["spread"]
    if before:
        columns["drift_bits"] = measures.drift(tally.counts, before.counts)
    compared = comparison(run, tally, other, before) if other and before else None
    quality = perplexity(run, other)
    episodes = _with_the_models_own(found.episodes, quality, compared)
    notes = list(_notes(run, other, found, options))
    if quality.undecided:
        notes.append(f"Perplexity cannot be judged: {quality.undecided}.")
    try:
        placements = list(_placements(tally.counts, options.devices))
    except MoescopeError as error:
        placements = []
        notes.append(f"No placement was planned: {error}.")
    document: Document = _plain(
        {
            "version": VERSION,
            "file": str(path),
            "kind": "trace" if run.stepwise else "load",
            "model": {
                "name": model.name,
                "fingerprint": model.fingerprint or None,
                "layers": len(model.layers),
                "experts": model.experts,
                "top_k": model.top_k if knows_k else None,
            },
            "tokens": run.tokens if knows_k else None,
            "step_tokens": options.step_tokens if run.stepwise else None,
            "profile": options.profile,
            "judged": found.judged,
            "conditions": [asdict(episode) | {"advice": for_a_file(episode.advice)} for episode in episodes],
            "notes": notes,
            "perplexity": asdict(quality) if quality.tokens or quality.undecided else None,
            "mean": {name: measures.layer_mean(values) for name, values in columns.items()},
            "activation_ratios": model.activation_ratios() or None,
            "overflow": [
                {"capacity_factor": factor, "overflow": share}
                for factor, share in zip(CAPACITY_FACTORS, found.overflow, strict=True)
                if math.isfinite(share)
            ],
            "cache_miss_curve": found.miss_curve if np.isfinite(found.miss_curve).all() else None,
            "placements": placements,
            "comparison": compared and {"baseline": str(baseline)} | compared,
            "layers": [
                {"layer": layer, "tokens": int(tally.tokens[row]) if knows_k else None}
                | {name: values[row] for name, values in columns.items()}
                | {"hottest_expert": counts.argmax() if counts.any() else None, "counts": counts}
                for row, (layer, counts) in enumerate(zip(model.layers, tally.counts, strict=True))
            ],
        }
    )
    return Report(document, before.counts if before else None, found.course)


def _with_the_models_own(episodes: list[Verdict], quality: Perplexity, compared: Document | None) -> list[Verdict]:
    """Adds the conditions that only a fixed input can show, and keeps the worst first."""
    verdict, loss_compared = harm(quality), compared is not None and not quality.undecided
    if compared:
        if not (verdict or loss_compared):
            verdict = rerouted_beyond_rounding(compared)
        if drift := drift_of_the_model(compared, loss_compared=loss_compared):
            episodes = [*(held for held in episodes if held.condition != "drift"), drift]
    if verdict or loss_compared:  # The routes only stand in for the loss.
        episodes = [*filter(None, [verdict]), *(held for held in episodes if held.condition != "model_suspect")]
    return sorted(episodes, key=lambda held: -SEVERITIES.index(held.severity))


def _completed(path: Path, recording: Recording, other: Recording) -> Recording:
    """Opens the file again if the other states a number of experts, or of experts a token, that it had to assume."""
    hints = {}
    if "top_k" in recording.assumed and "top_k" not in other.assumed:
        hints["top_k"] = other.model.top_k
    if "experts" in recording.assumed and other.model.experts > recording.model.experts:
        hints["experts"] = other.model.experts
    return open_routing(path, **hints) if hints else recording


def _placements(counts: Array, devices: int | None) -> Iterator[dict[str, Any]]:
    experts = counts.shape[1]
    usual = [count for count in USUAL_DEVICES if experts >= 2 * count and experts % count == 0]
    for count in [devices] if devices else usual[-_SHOWN_DEVICES:]:
        found = plan(counts, count)
        names = ("before", "after", "saving", "moved", "worthwhile", "objection")
        yield {"devices": count} | {name: getattr(found, name) for name in names}


def _notes(run: Recording, other: Recording | None, found: Scan, options: ScanOptions) -> Iterator[str]:
    model, window = run.model, options.limits.window_tokens
    yield from run.notes
    if not found.judged:
        tokens = f"{'about ' * ('top_k' in run.assumed)}{run.tokens:,}"
        yield (
            f"Too few tokens to judge: a verdict needs {window:,} and the file has {tokens}. "
            "So few make even a healthy router look uneven."
        )
    if "top_k" in run.assumed:
        yield (
            "The file does not say how many experts a token uses, so tokens and spread are left out and the conditions "
            f"assume {model.top_k}. Give --top-k."
        )
    if "experts" in run.assumed:
        yield f"The file does not say how many experts there are; its ids suggest {model.experts}. Give --experts."
    if other is None:
        if options.profile == "adaptive" and found.judged:
            yield (
                "Without --baseline, dead or hot experts and shifted entropy show only if they begin in the trace."
                if run.stepwise
                else "Without --baseline, dead or hot experts and shifted entropy cannot be judged."
            )
    else:
        if not found.compared:
            yield f"The baseline has too few tokens to judge by: it needs {window // 2:,}."
        if other.model.layers != model.layers:
            yield "The two files number their layers differently, so the layers are paired in order."
        if model.differs_from(other.model):
            yield "The two runs have different weights."
    for until in np.unique(found.routed_until[found.routed_until < found.routed_until.max() - options.step_tokens / 2]):
        layers = numbers("layer", np.compress(found.routed_until == until, model.layers).tolist())
        after = f" after about token {until:,.0f}" if until else ""
        yield f"No route was seen in {layers}{after}, so no fault can show there."
    for condition in sorted(found.overflowed):
        yield f"{condition} held more than {MAX_EPISODES} times. Its last entry stands for all the later ones."
    if found.coarse:
        yield (
            f"A long trace is judged by whole windows of {window:,} tokens, up to {JOINED_WINDOWS} at once while "
            "they route alike. A critical fault is dated to within a step, and any other to within a window."
        )
    if found.miss_stride > 1:
        yield f"The miss curve is sampled from one step in {found.miss_stride}. The other measures count every token."


def _plain(value: Any) -> Any:
    """As JSON can hold it, without the keys whose values are not known."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        items = ((key, _plain(item)) for key, item in value.items())
        return {
            key: item
            for key, item in items
            if item is not None and not (isinstance(item, float) and not math.isfinite(item))
        }
    return value
