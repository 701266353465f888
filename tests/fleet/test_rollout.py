"""Canaries beside stable pods, with real models, agents, Prometheus and Alertmanager, and default settings."""

import contextlib
import copy
import itertools
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import moescope
from alerts.__main__ import RULES
from alerts.rollout import BEFORE
from tests.support.agent import eventually
from tests.support.alertmanager import alertmanager
from tests.support.canary import canary_queries
from tests.support.checks import latest, save, trained_model
from tests.support.fleet import fleet_of
from tests.support.model_faults import Damage, rounded, scaled
from tests.support.models import GRANITE
from tests.support.prometheus import prometheus, scrape_job
from tests.support.vllm import EAGER, serving

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

PROMPT_TOKENS, PROMPTS = 512, 8


class Rollout:
    """One agent process for each of `revisions`, started when it is asked for."""

    def __init__(self, stack, home, revisions):
        self._fleet, self._revisions = stack.enter_context(fleet_of(home, len(revisions))), revisions
        url, self._received = stack.enter_context(alertmanager(home, wait="1s"))
        targets = [
            scrape_job("moescope", address, namespace="prod", pod=f"chat-{revision}-{slot}", revision=revision)
            for slot, (address, revision) in enumerate(zip(self._fleet.addresses, revisions, strict=True))
        ]
        job = targets[0] | {"static_configs": [target["static_configs"][0] for target in targets]}
        alerting = {"alertmanagers": [{"static_configs": [{"targets": [url.removeprefix("http://")]}]}]}
        self.query = stack.enter_context(
            prometheus(home, [job], "1s", rule_files=[f"{RULES}/*.yaml"], alerting=alerting)
        )
        self._unused = list(enumerate(revisions))

    def agent(self, revision, **settings):
        self._unused.remove(first := next(pair for pair in self._unused if pair[1] == revision))
        return self._fleet.agent(first[0], own_process=True, **settings)

    def analysis(self, revision):
        """What Argo Rollouts would get."""
        ((_, result),) = self.query(canary_queries("prod", "chat", revision)[0])
        return result

    def was_reported(self, revision):
        return f"in revision {revision}" in str([*self._received["slack"], *self._received["pagerduty"]])

    def ever_alerted(self, revision):
        return self.query(f'max_over_time(ALERTS{{revision="{revision}", severity!="info"}}[1h])')


def renumber_and_perturb(damage):
    """Stands for further training: other experts have each number, and every weight has moved a little."""
    random = torch.Generator().manual_seed(0)

    def change(weight):
        return weight.roll(3, 0).add_(
            torch.randn(weight.shape[1:], generator=random), alpha=0.02 * float(weight[0].std())
        )

    damage.experts(change)
    damage.routers(change)


def quantise(damage):
    damage.experts(rounded(8))
    damage.routers(rounded(4))


def zero_three_quarters(weight):
    return scaled(slice(len(weight) // 4, None), 0)(weight)


HEALTHY = {"same": lambda _: None, "quantised": quantise, "retrained": renumber_and_perturb}
FAULTY = {
    "tripled": lambda damage: damage.routers(lambda weight: weight * 3),
    "zeroed": lambda damage: damage.routers(zero_three_quarters),
}


class Granite:
    """Its first eight layers, which route as they do in the whole model. Copies share the weights that they keep."""

    def __init__(self):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            GRANITE, num_hidden_layers=8, dtype=torch.float32
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
        texts = (text[:6000] for _, text in sorted(topics.items()) if len(text) > 3500)
        self._prompts = itertools.cycle(
            tokenizer(text, return_tensors="pt").input_ids[:, :PROMPT_TOKENS] for text in texts
        )

    def serve(self, pod, change=HEALTHY["same"]):
        """Yields the tokens so far and the pod's warnings, after each prompt."""
        shared = {id(weight): torch.nn.Parameter(weight.data, False) for weight in self._model.parameters()}
        change(Damage(model := copy.deepcopy(self._model, shared)))
        handle = pod.stack.enter_context(moescope.attach(model, pod.folder.root))
        for number in range(1, PROMPTS + 1):
            model.model(next(self._prompts), use_cache=False)
            handle.flush()
            tokens = number * PROMPT_TOKENS
            eventually(lambda tokens=tokens: pod.value("moe_tokens_total", layer="0") == tokens)
            yield tokens, pod.card["conditions"]


@pytest.mark.granite
def test_bad_canaries_of_granite_warn_within_4096_tokens_and_healthy_ones_do_not(tmp_path):
    granite = Granite()
    with contextlib.ExitStack() as stack:
        rollout = Rollout(stack, tmp_path, ["stable", "stable", *HEALTHY, *FAULTY, "recreated"])
        stable = [rollout.agent("stable") for _ in range(2)]
        assert not any(warnings for pod in stable for _, warnings in granite.serve(pod))
        for name, change in (HEALTHY | FAULTY).items():
            canary = rollout.agent(name)
            assert rollout.analysis(name) == -1
            warned = [(tokens, warnings) for tokens, warnings in granite.serve(canary, change) if warnings]
            moved = eventually(
                lambda name=name: rollout.query(f'instance:moe_rollout_measure:change{{revision="{name}"}}')
            )
            print(f"{name}: first warning {warned[:1]}, entropy moved by {moved[0][1]:.3f} nats")
            assert "baseline" in canary.card["inherited"] and bool(warned) == (name in FAULTY)
            eventually(lambda name=name: rollout.analysis(name) == (name in FAULTY))
            eventually(lambda name=name: rollout.was_reported(name) == (name in FAULTY))
            assert all(labels["revision"] not in FAULTY for labels, _ in rollout.query(BEFORE))
            canary.stop()
        assert not any(map(rollout.ever_alerted, ("stable", *HEALTHY)))

        # With no old pod left its agent learns the fault, and only Prometheus can tell.
        for pod in stable:
            pod.stop()
        assert not any(warnings for _, warnings in granite.serve(rollout.agent("recreated"), FAULTY["tripled"]))
        eventually(lambda: rollout.analysis("recreated") == 1 and rollout.was_reported("recreated"))


@pytest.mark.rig
def test_damaged_experts_on_live_vllm_are_caught_by_the_first_check(tmp_path):
    changes = HEALTHY | {"damaged": lambda damage: damage.experts(scaled(slice(2), 0), [1], ("down_proj",))}
    del changes["same"]
    with contextlib.ExitStack() as stack:
        rollout = Rollout(stack, tmp_path, ["stable", *changes])

        def start(name, change):
            change(Damage(model := trained_model()))
            pod, home = rollout.agent(name), tmp_path / name
            pod.stack.enter_context(
                serving(home, save(model, home / "model"), *EAGER, folder=pod.folder, tokenizer=True)
            )
            return pod, latest(pod)["worst"]

        assert start("stable", HEALTHY["same"])[1]["verdict"] == "unknown"
        for name, change in changes.items():
            canary, report = start(name, change)
            print(f"{name}: {report['verdict']}. {report['summary']}")
            damaged = name == "damaged"
            assert report["verdict"] in (("suspect", "broken") if damaged else ("same", "changed"))
            assert canary.value("moe_checks_total", verdict="unknown") == 0 and not canary.counts().any()
            eventually(
                lambda name=name, damaged=damaged: rollout.analysis(name) == rollout.was_reported(name) == damaged
            )
            canary.stop()
        assert not any(map(rollout.ever_alerted, ("stable", "quantised", "retrained")))
