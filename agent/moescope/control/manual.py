"""What a person asks for with `rebalance`."""

from __future__ import annotations

import math
import time
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from moescope.control.changes import Change, combined
from moescope.control.channel import Link
from moescope.control.jobs import Job, Waiting, apply, dry_run, figures, measure
from moescope.errors import MoescopeError
from moescope.formats.bias import bias_from
from moescope.routing.cache import CacheStatus
from moescope.routing.limits import LIMITS, check
from moescope.routing.measures import layer_mean
from moescope.routing.steps import Array
from moescope.routing.tuning import ROUTER_ACTIONS, Tuning, layer_rows
from moescope_rebalance import router
from moescope_rebalance.controller import LOAD_CONDITIONS

UPSET = 0.05  # the loss of ELBI at which a temperature has upset a router's correction
_MEASURE_SECONDS = (3.0, 8.0)  # until any tokens will do, and until none


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    tau: float | Literal["auto"] | None = Field(
        None, description="A temperature, or the one for the baseline's entropy."
    )
    bias: float | None = Field(None, description="Fit a selection bias within this bound, in logits.")
    bias_document: dict[str, Any] | None = Field(None, description="The contents of a bias file.")
    cooldown: bool | None = None
    cache_size: int | None = None
    capacity_factor: float | None = None
    paused: bool | None = Field(None, description="Whether the hook stops recording.")
    reset: bool = Field(False, description="Undo all manual and automatic changes.")
    layers: list[int] | None = Field(None, description="By the model's own numbers. By default, all.")
    ttl: float | None = Field(None, description="Seconds after which the change lapses.")
    dry_run: bool = False
    force: bool = Field(False, description="Skip the checks of a bias file's checkpoint and of a temperature's effect.")

    @property
    def actions(self) -> list[str]:
        names = (*ROUTER_ACTIONS, "cache_size", "capacity_factor", "paused")
        given = vars(self) | {"bias": self.bias if self.bias_document is None else True}
        return [name for name in names if given[name] is not None]

    def check(self, link: Link) -> None:
        """Raises MoescopeError for what is wrong at first sight."""
        for name in LIMITS:
            if (value := getattr(self, name)) not in (None, "auto"):
                check(name, value)
        actions, model = self.actions, link.engine.model
        if self.reset == bool(actions) or (self.reset and (self.dry_run or self.ttl)):
            raise MoescopeError("give a setting to change, or else --reset alone")
        if self.bias is not None and self.bias_document is not None:
            raise MoescopeError("give --bias or --load-bias, not both")
        if self.layers is not None and not (actions and set(actions) <= set(ROUTER_ACTIONS)):
            raise MoescopeError("--layers goes only with --tau, a bias and --cooldown")
        layer_rows(self.layers, model)
        if self.dry_run and {"capacity_factor", "paused"} & set(actions):
            raise MoescopeError("--dry-run predicts only --tau, a bias, --cooldown and --cache-size")
        if self.bias_document is not None:
            bias_from(self.bias_document, model, any_checkpoint=self.force)
        # A reset is never refused: it also keeps a change from reaching an engine that has yet to restart.
        for action in () if self.dry_run else actions:
            if why := link.refusal(action):
                raise MoescopeError(f"cannot set {action.replace('_', ' ')}: {why}")
        if self.cache_size is not None:
            cache = CacheStatus.of(link.engine.latest.reports.get("cache"))
            most = cache.maximum if cache and not self.dry_run else model.experts
            if self.cache_size > most:
                hint = "; MOESCOPE_CACHE_MAX or cache_max sets the limit" * (most < model.experts)
                raise MoescopeError(f"cache size must be from 1 to {most}, not {self.cache_size}{hint}")


def carry_out(request: Request, link: Link, job: Job) -> Waiting[None]:
    if request.reset:
        yield from _reset(link, job)
        return
    model, asked = link.engine.model, time.monotonic()
    rows = layer_rows(request.layers, model)
    values = {action: getattr(request, action) for action in request.actions}
    if request.tau == "auto":
        values["tau"] = yield from _solve_tau(link, rows)
    if request.bias_document is not None:
        values["bias"] = bias_from(request.bias_document, model, any_checkpoint=request.force)
    elif request.bias is not None:
        values["bias"] = yield from _fit_bias(link, request.bias)
    changes = [Change.of(action, "manual", value, model, rows) for action, value in values.items()]
    for change in changes:
        change.expires = asked + (request.ttl or math.inf)
    what = " and ".join(change.text for change in changes)

    upsets = model.corrected and (request.tau not in (None, 1) or request.cooldown) and not request.force
    if request.dry_run or upsets:
        yield from _predict(link, changes, job)
    if request.dry_run:
        job.lines += [f"Dry run of {what}: nothing was changed.", *_cautions(request, link)]
        return
    if upsets:
        now, then = (job.figures[column]["elbi"] for column in ("now", "predicted"))
        verdict = (
            f"this router selects with a correction or by group, and a dry run takes ELBI from {now:.3f} to {then:.3f}"
        )
        if then < now - UPSET:
            raise MoescopeError(f"nothing has changed: {verdict}; add --force to go ahead")
        job.lines.append(f"Tried first, since {verdict}.")

    before = link.recent()
    yield from apply(link, *changes)
    lapse = f" It lapses after {request.ttl:g} s." if request.ttl else ""
    job.lines += [f"In force: {what}. {_acknowledged(link)}{lapse}", *_cautions(request, link)]
    if not link.wanted.paused and request.actions != ["paused"]:
        enough = link.settings().controller.verify_tokens
        after = yield from measure(link, enough, *_MEASURE_SECONDS)
        if (fewest := min(before.tokens.max(), after.tokens.max())) < enough:
            job.lines.append(
                f"{fewest:,.0f} tokens are too few to compare ELBI: a few tokens of one request always look uneven. "
                "`moescope status` will show it over a whole window."
            )
        job.figures = {"before": figures(before, model.top_k, rows), "after": figures(after, model.top_k, rows)}


def _reset(link: Link, job: Job) -> Waiting[None]:
    link.drop([*link.of("manual"), *link.of("automatic")], why="it was reset")
    if why := link.refusal(""):
        job.lines.append(f"No change is stored any more. Nothing was sent: {why}.")
        return
    yield from apply(link, Change("reset", "manual", Tuning(), "all manual and automatic changes undone"))
    kept = " and ".join(change.text for change in link.of("config"))
    job.lines.append(f"Reset: {f'only the config has {kept}' if kept else 'all is neutral'}. {_acknowledged(link)}")


def _solve_tau(link: Link, rows: Array) -> Waiting[Array]:
    """One factor on the temperatures in force, so that the mean entropy of `rows` is the baseline's. -> [L]"""
    model, health = link.engine.model, link.engine.health
    if not (health.judge.ready and np.isfinite(health.baseline.entropy[rows]).any()):
        raise MoescopeError("the baseline has no entropy yet; give --tau a number, or pin one with `moescope baseline`")
    tau, _, cooldown = link.wanted.dense(model)
    grid = [Tuning(model.layers, tau * factor, cooldown=cooldown) for factor in router.TAU_FACTORS.tolist()]
    forecast = yield from dry_run(link, grid)
    factor = router.solve_tau(forecast.entropy[:, rows], health.baseline.entropy[rows], model.experts)
    if math.isnan(factor):
        raise MoescopeError("these layers gave no finite logits to solve for")
    return np.asarray((tau * factor).round(3).clip(*LIMITS["tau"]))


def _fit_bias(link: Link, bound: float) -> Waiting[Array]:
    """Goes on from the bias in force, so that asking again refines it. -> [L, E]"""
    model, enough = link.engine.model, link.settings().controller.sample_tokens
    if link.recent().tokens.max() < enough:  # A dry run is the wait for traffic, and refuses where it cannot come.
        yield from dry_run(link, [link.wanted])
    tau, bias, cooldown = link.wanted.dense(model)
    candidates = router.bias_candidates(bias, router.excess_load(link.recent().counts), bound)
    forecast = yield from dry_run(link, [Tuning(model.layers, tau, each, cooldown) for each in candidates])
    return router.evenest_bias(candidates, forecast.elbi)


def _predict(link: Link, changes: list[Change], job: Job) -> Waiting[None]:
    model, candidate = link.engine.model, combined([*link.changes, *changes], link.engine.model)
    now: dict[str, float] = {}
    predicted: dict[str, float] = {}
    if routers := [change for change in changes if change.action in ROUTER_ACTIONS]:
        if (link.wanted.dense(model)[2] > candidate.dense(model)[2]).any():
            raise MoescopeError("the end of a cool-down cannot be predicted: the sampled logits are cooled already")
        forecast = yield from dry_run(link, [link.wanted, candidate])
        rows = np.isin(model.layers, routers[0].tuning.layers)
        for at, column in enumerate((now, predicted)):
            column["tokens"] = float(forecast.tokens.max())
            column.update({name: layer_mean(getattr(forecast, name)[at, rows]) for name in ("elbi", "entropy")})
        predicted["moved"] = layer_mean(forecast.moved[1])
        predicted["budget"] = link.settings().controller.budget
    if candidate.cache_size is not None and len(routers) < len(changes):
        predicted["cache_miss"] = float(link.engine.misses.ratios()[candidate.cache_size])
        now["cache_miss"] = figures(link.recent(), model.top_k, np.ones(len(model.layers), bool))["cache_miss"]
        if math.isnan(predicted["cache_miss"]):
            raise MoescopeError("the agent has seen no steps to predict the cache's misses from")
    job.figures = {"now": now, "predicted": predicted}


def _acknowledged(link: Link) -> str:
    ranks, total = len(link.answers), link.engine.latest.identity.ranks
    steps = {answer.step for answer in link.answers if answer}
    when = f" from step {steps.pop()}" if len(steps) == 1 and None not in steps else ""
    elsewhere = (
        " The others answer in their own pods; layers that only they hold stay as they are." * link.engine.partial
    )
    return f"Acknowledged by {ranks} of {max(ranks, total)} rank{'s' * (max(ranks, total) > 1)}{when}.{elsewhere}"


def _cautions(request: Request, link: Link) -> list[str]:
    held = [verdict.condition for verdict in link.engine.health.verdicts]
    load = [condition for condition in held if condition in LOAD_CONDITIONS]
    instead = "`rebalance plan` evens out GPUs at no cost in quality, and `--bias` evens out experts at some."
    cautions = []
    if request.tau not in (None, 1) and load:
        cautions.append(f"The complaint is load ({', '.join(load)}), which temperature cannot cure. {instead}")
    elif request.tau not in (None, 1) and "entropy_shift" not in held:
        cautions.append(f"Temperature moves entropy, and cannot balance load. {instead}")
    if "bias" in request.actions:
        cautions.append("A bias costs quality, most of all on memorised text; `rebalance evaluate` measures how much.")
    return cautions
