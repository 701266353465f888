"""What moved between two runs of one model."""

from __future__ import annotations

from typing import Any

import numpy as np

from moescope.formats import Recording
from moescope.formats.trace import CHUNK_IDS, Trace
from moescope.health.verdict import Verdict
from moescope.routing import measures
from moescope.routing.measures import layer_mean, mean_entropy, ratio
from moescope.routing.steps import Array
from moescope.routing.tally import Tally

MOVED_EXPERTS = 20
PAIRED_TOKENS = 1 << 16
NOTED_REROUTING = 0.01  # of a layer's routes
# Of all routes. On Granite, rounding changes up to 9% and permuted experts 54%.
SUSPECT_REROUTING = 0.2
SUSPECT_TOKENS = 256  # Over fewer, other prompts may by chance have the same first-of-their-kind flags.


def comparison(run: Recording, now: Tally, baseline: Recording, before: Tally) -> dict[str, Any]:
    """The layers by their drift and the experts by their change of share, the largest first."""
    layers = run.model.layers
    drift = measures.drift(now.counts, before.counts)
    elbi = measures.elbi(now.counts) - measures.elbi(before.counts)
    entropy = mean_entropy(now) - mean_entropy(before)
    rerouted, paired = _rerouted(run, baseline)
    share, usual = measures.shares(now.counts), measures.shares(before.counts)
    change = np.nan_to_num(share - usual)
    moved = np.argsort(-np.abs(change), axis=None, kind="stable")[: min(MOVED_EXPERTS, np.count_nonzero(change))]
    return {
        "drift_bits": layer_mean(drift),
        "rerouted": layer_mean(rerouted),
        "paired_tokens": paired or None,
        "layers": [
            {
                "layer": layers[row],
                "drift_bits": drift[row],
                "rerouted": rerouted[row],
                "elbi_change": elbi[row],
                "router_entropy_change": entropy[row],
            }
            for row in np.argsort(-drift, kind="stable")
        ],
        "experts": [
            {"layer": layers[row], "expert": expert, "share": share[row, expert], "baseline_share": usual[row, expert]}
            for row, expert in zip(*np.unravel_index(moved, change.shape), strict=True)
        ],
    }


def drift_of_the_model(compared: dict[str, Any], *, loss_compared: bool) -> Verdict | None:
    """Drift on the same tokens. The agent's rule allows for changes of traffic, and here there are none."""
    moved = [row for row in compared["layers"] if row["rerouted"] > NOTED_REROUTING]
    if not moved:
        return None
    worst = max(moved, key=lambda row: row["rerouted"])
    return Verdict(
        "drift",
        "info",
        tuple(sorted(row["layer"] for row in moved)),
        (),
        worst["rerouted"],
        NOTED_REROUTING,
        "On the same tokens, {rerouted:.1%} of routes changed".format_map(compared)
        + ", and {rerouted:.1%} in layer {layer}.".format_map(worst),
        "The model or its precision has changed, not the traffic."
        + " Check the quality of its answers before a release." * (not loss_compared),
    )


def rerouted_beyond_rounding(compared: dict[str, Any]) -> Verdict | None:
    """Stands in where losses cannot be compared. Routes show only gross faults, so this never clears a model."""
    if (compared["paired_tokens"] or 0) < SUSPECT_TOKENS or not compared["rerouted"] > SUSPECT_REROUTING:
        return None
    return Verdict(
        "model_suspect",
        "warning",
        tuple(sorted(row["layer"] for row in compared["layers"] if row["rerouted"] > SUSPECT_REROUTING)),
        (),
        compared["rerouted"],
        SUSPECT_REROUTING,
        f"On the same tokens, {compared['rerouted']:.1%} of routes changed, far more than rounding explains.",
        "Record both checkpoints with `moescope record --model`, whose loss tells harm from a fine-tune.",
    )


def _rerouted(run: Recording, baseline: Recording) -> tuple[Array, int]:
    """The share of routes [L] that a token did not take in the baseline, and the tokens behind it.

    Moves in opposite directions cancel in the counts, so this shows far smaller changes than drift does. It needs the
    same tokens in both traces, which shows in the same pattern of first-of-their-kind flags.
    """
    layers, top_k = len(run.model.layers), run.model.top_k
    unknown = np.full(layers, np.nan), 0
    if not (isinstance(run, Trace) and isinstance(baseline, Trace) and run.first and baseline.first):
        return unknown
    if run.tokens != baseline.tokens:
        return unknown
    if run.input_digest and baseline.input_digest and run.input_digest != baseline.input_digest:
        return unknown
    tokens, chunk = min(run.tokens, PAIRED_TOKENS), max(CHUNK_IDS // (layers * top_k), 1)
    changed, routes = np.zeros((2, layers))
    with run.routes() as ours, baseline.routes() as theirs:
        for start in range(0, tokens, chunk):
            new, old = ours(count := min(chunk, tokens - start)), theirs(count)
            if not np.all(new.first == old.first):
                return unknown
            ids = np.ascontiguousarray(new.ids.T)
            fresh = ids >= 0
            routes += fresh.sum(axis=(0, 2))
            for earlier in np.ascontiguousarray(old.ids.T):
                fresh &= ids != earlier
            changed += fresh.sum(axis=(0, 2))
    return ratio(changed, routes), tokens
