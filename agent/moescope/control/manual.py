"""What a person asks for with `rebalance`."""

import math
import time

import numpy as np

from moescope.api.control import Author, Request
from moescope.control.advice import cautions
from moescope.control.changes import Change, combined
from moescope.control.jobs import SAMPLE_SECONDS, Job, Waiting, apply, dry_run, measure, signals, try_biases
from moescope.control.reconciler import Reconciler
from moescope.errors import MoescopeError
from moescope.formats.bias import bias_from
from moescope.routing.actions import ROUTER_ACTIONS, TAU
from moescope.routing.measures import layer_mean
from moescope.routing.steps import Array
from moescope.routing.tuning import Tuning, layer_rows
from moescope_rebalance import bias, temperature

MEASURE_SECONDS = (3.0, 8.0)  # until any tokens will do, and until none


def check_request(request: Request, reconciler: Reconciler) -> None:
    """Raises MoescopeError for what is wrong at first sight."""
    request.check()
    model = reconciler.engine.model
    layer_rows(request.layers, model)
    if request.bias_document is not None:
        bias_from(request.bias_document, model, any_checkpoint=request.force)
    # A reset is never refused: it also keeps a change from reaching an engine that has yet to restart.
    reconciler.channel.require(() if request.dry_run else request.actions)
    if request.cache_size is not None:
        cache = reconciler.engine.latest.reports.cache
        most = cache.maximum if cache and not request.dry_run else model.experts
        if request.cache_size > most:
            hint = "; MOESCOPE_CACHE_MAX or cache_max sets the limit" * (most < model.experts)
            raise MoescopeError(f"cache size must be from 1 to {most}, not {request.cache_size}{hint}")


def changes_for(request: Request, reconciler: Reconciler, author: Author) -> Waiting[list[Change]]:
    """Fits what the request leaves open."""
    model, limits = reconciler.engine.model, reconciler.settings().controller
    rows = layer_rows(request.layers, model)
    values = {action: getattr(request, action) for action in request.actions}
    if request.tau == "auto":
        values["tau"] = yield from _solve_tau(reconciler, rows)
    if request.bias_document is not None:
        values["bias"] = bias_from(request.bias_document, model, any_checkpoint=request.force)
    elif request.bias is not None:
        tried, forecast = yield from try_biases(reconciler, limits.sample_tokens, SAMPLE_SECONDS, request.bias)
        values["bias"] = bias.evenest(tried, forecast)
    changes = [Change.of(action, "manual", value, model, rows) for action, value in values.items()]
    for change in changes:
        change.author = author
    return changes


def carry_out(request: Request, reconciler: Reconciler, author: Author, job: Job) -> Waiting[None]:
    if request.reset:
        yield from _reset(reconciler, author, job)
        return
    limits, asked = reconciler.settings().controller, time.monotonic()
    rows = layer_rows(request.layers, reconciler.engine.model)
    changes = yield from changes_for(request, reconciler, author)
    for change in changes:
        change.expires = asked + (request.ttl or math.inf)
    what = " and ".join(change.text for change in changes)
    if request.dry_run:
        yield from _predict(reconciler, changes, rows, job)
        job.lines += [f"Dry run of {what}: nothing was changed.", *cautions(request, reconciler.engine)]
        return

    before = reconciler.recent()
    warned = list(cautions(request, reconciler.engine))  # Soon the change itself may raise a condition.
    job.lines += yield from apply(reconciler, changes, force=request.force)
    lapse = f" It lapses after {request.ttl:g} s." if request.ttl else ""
    job.lines += [f"In force: {what}. {_acknowledged(reconciler)}{lapse}", *warned]
    if not reconciler.wanted.paused and request.actions != ["paused"]:
        after = yield from measure(reconciler, limits.verify_tokens, *MEASURE_SECONDS)
        if (fewest := min(before.tokens.max(), after.tokens.max())) < limits.verify_tokens:
            job.lines.append(
                f"{fewest:,.0f} tokens are too few to compare ELBI: a few tokens of one request always look uneven. "
                "`moescope status` will show it over a whole window."
            )
        job.figures = {"before": signals(before, rows), "after": signals(after, rows)}


def _reset(reconciler: Reconciler, author: Author, job: Job) -> Waiting[None]:
    changes, channel = reconciler.changes, reconciler.channel
    reconciler.drop([*changes.of("manual"), *changes.of("automatic")], why="it was reset")
    if reconciler.write_error:
        raise MoescopeError(f"the reset is not complete: {reconciler.write_error}; it goes on trying while it runs")
    if channel.unreachable:
        if any(report.actions for report in channel.reports.values()):
            raise MoescopeError(f"the engine stays as it is: {channel.unreachable}")
        job.lines.append(f"No change is stored any more. Nothing was sent: {channel.unreachable}.")
        return
    reset = Change("reset", "manual", Tuning(), "all manual and automatic changes undone", author=author)
    yield from apply(reconciler, [reset])
    kept = " and ".join(change.text for change in changes.of("config"))
    job.lines.append(
        f"Reset: {f'only the config has {kept}' if kept else 'all is neutral'}. {_acknowledged(reconciler)}"
    )


def _solve_tau(reconciler: Reconciler, rows: Array) -> Waiting[Array]:
    """One factor on the temperatures in force, so that the mean entropy of `rows` is the baseline's. -> [L]"""
    model, health, in_force = reconciler.engine.model, reconciler.engine.health, reconciler.wanted
    if not (health.judge.ready and np.isfinite(health.baseline.entropy[rows]).any()):
        raise MoescopeError("the baseline has no entropy yet; give --tau a number, or pin one with `moescope baseline`")
    forecast = yield from dry_run(reconciler, temperature.candidates(model, in_force))
    factor = temperature.solve(forecast, health.baseline.entropy, rows, model.experts)
    if math.isnan(factor):
        raise MoescopeError("these layers gave no finite logits to solve for")
    return np.asarray((in_force.dense(model)[0] * factor).round(3).clip(*TAU.limits))


def _predict(reconciler: Reconciler, changes: list[Change], rows: Array, job: Job) -> Waiting[None]:
    engine, in_force, actions = reconciler.engine, reconciler.wanted, {change.action for change in changes}
    candidate = combined([*reconciler.changes.all, *changes], engine.model)
    now: dict[str, float] = {}
    predicted: dict[str, float] = {}
    if actions.intersection(ROUTER_ACTIONS):
        if (in_force.dense(engine.model)[2] > candidate.dense(engine.model)[2]).any():
            raise MoescopeError("the end of a cool-down cannot be predicted: the sampled logits are cooled already")
        forecast = yield from dry_run(reconciler, [in_force, candidate])
        for column, elbi, entropy in zip((now, predicted), forecast.elbi, forecast.entropy, strict=True):
            column.update(
                tokens=float(forecast.tokens.max()), elbi=layer_mean(elbi[rows]), entropy=layer_mean(entropy[rows])
            )
        predicted.update(moved=layer_mean(forecast.moved[1]), budget=reconciler.settings().controller.budget)
    if "cache_size" in actions:
        predicted["cache_miss"] = float(engine.miss_ratios[candidate.cache_size])
        now["cache_miss"] = signals(reconciler.recent())["cache_miss"]
        if math.isnan(predicted["cache_miss"]):
            raise MoescopeError("the agent has seen no steps to predict the cache's misses from")
    job.figures = {"now": now, "predicted": predicted}


def _acknowledged(reconciler: Reconciler) -> str:
    engine, reports = reconciler.engine, reconciler.channel.reports.values()
    total = max(len(reconciler.channel.ranks), engine.latest.identity.ranks)
    steps = {report.step for report in reports}
    when = f" from step {steps.pop()}" if len(steps) == 1 and None not in steps else ""
    elsewhere = " The others answer in their own pods; layers that only they hold stay as they are." * engine.partial
    return f"Acknowledged by {len(reports)} of {total} rank{'s' * (total > 1)}{when}.{elsewhere}"
