import copy
from functools import partial

import numpy as np
import pytest
import torch

from moescope.exchange.tuning import TuningUpdate
from moescope.hook.engines.transformers.layers import find_layers
from moescope.hook.engines.transformers.steering import TransformersSteering
from moescope.hook.recording.recorder import Recorder
from moescope.hook.steering.router import Steering, armed, by_expert
from moescope.hook.steering.shadow import ShadowRouter
from moescope.hook.steering.tuner import Tuner
from moescope.routing.measures import elbi
from moescope.routing.model import Model
from moescope.routing.tuning import Tuning
from tests.support.agent import identity
from tests.support.control import outputs, routers, scale_routers
from tests.support.models import published, tiny_model

FAMILIES = "mixtral qwen2_moe olmoe deepseek_v2 deepseek_v3 gpt_oss granitemoe glm4_moe jamba minimax_m2 ernie4_5_moe"
MODEL = Model("m", (1, 3), 8, 2)
BIAS = np.random.default_rng(0).normal(0, 0.7, (2, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def steered(model):
    steering = TransformersSteering(find_layers(model))
    layers = steering.model.layers
    return steering, lambda **values: steering.prepare(
        Tuning(layers, **{name: np.array([value] * len(layers)) for name, value in values.items()})
    )()


def first_routing(model):
    """The first routed layer's logits, weights and ids. Its input does not depend on any router."""
    kept = []
    hook = routers(model)[0].register_forward_hook(lambda *call: kept.append(call[2]))
    outputs(model)
    hook.remove()
    return kept[0]


def select(row, logits):
    weights, ids = logits.softmax(-1).topk(2)
    return weights / weights.sum(-1, keepdim=True), ids


def route(steering, row, logits):
    tempered, biased = steering.shape(row, logits)
    weights, ids = select(row, biased)
    return steering.reweigh(row, weights, ids, tempered, biased), ids


@pytest.mark.parametrize("family", FAMILIES.split())
def test_tau_2_undoes_doubled_router_weights_exactly(family):
    model = tiny_model(family)
    for router in routers(model):
        router.weight.normal_(std=0.2)
    healthy = outputs(model)
    steering, steer = steered(model)
    assert torch.equal(outputs(model), healthy)
    for router in routers(model):
        for weight in (router.weight, getattr(router, "bias", None)):
            weight is None or weight.mul_(2)
    faulty = outputs(model)
    assert not torch.equal(faulty, healthy)
    steer(tau=2)
    assert torch.equal(outputs(model), healthy)
    steer()
    assert torch.equal(outputs(model), faulty)
    steering.remove()
    assert not any("forward" in vars(router) for router in routers(model))


@pytest.mark.parametrize(
    ("family", "weigh"),
    [
        ("granitemoe", lambda logits, ids: logits.gather(1, ids).softmax(-1)),
        ("mixtral", lambda logits, ids: logits.gather(1, ids).softmax(-1)),
        ("olmoe", lambda logits, ids: logits.softmax(-1).gather(1, ids)),
        ("deepseek_v3", lambda logits, ids: 2.5 * torch.nn.functional.normalize(logits.sigmoid().gather(1, ids), 1)),
    ],
)
def test_a_bias_changes_the_choice_but_not_the_weighing(family, weigh):
    model = tiny_model(family)
    _, steer = steered(model)
    plain, _, chosen = first_routing(model)
    steer(bias=BIAS[0], tau=1.5)
    logits, weights, ids = first_routing(model)
    assert not torch.equal(ids.sort().values, chosen.sort().values)
    torch.testing.assert_close(logits, plain / 1.5)
    torch.testing.assert_close(weights, weigh(plain / 1.5, ids))
    if family != "deepseek_v3":
        assert torch.equal(ids, (plain / 1.5 + torch.from_numpy(BIAS[0])).topk(2).indices)


def test_cooldown_standardises_and_clamps():
    steering = Steering(Model("m", (0,), 64, 2), torch.device("cpu"), select)
    steering.prepare(Tuning((0,), cooldown=np.array([True])))()
    logits = torch.stack([torch.linspace(100, 900, 64), torch.eye(64)[0] * 1e4, torch.ones(64)])
    cooled, _ = steering.shape(0, logits)
    assert float(cooled[0].std(correction=0)) == pytest.approx(2)
    assert float(cooled[0].mean()) == pytest.approx(0, abs=1e-5)
    assert cooled[1].max() == 5
    assert not cooled[2].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_armed_but_neutral_keeps_every_bit(dtype):
    steering = Steering(MODEL, torch.device("cpu"), select)
    assert steering.running[0] == ("tau", "bias", "cooldown")
    logits = (torch.randn(500, 8) * 5).to(dtype)
    logits[0, 0] = -torch.inf
    for ours, theirs in zip(route(steering, 0, logits), select(0, logits), strict=True):
        assert torch.equal(ours, theirs)


def test_a_graph_captured_while_neutral_follows_later_settings():
    from torch.fx.experimental.proxy_tensor import make_fx

    steering, logits = Steering(MODEL, torch.device("cpu"), select), torch.randn(50, 8)
    graph = make_fx(lambda logits: route(steering, 1, logits))(logits)  # Like a CUDA graph, it replays no Python.
    steering.prepare(Tuning((1, 3), np.array([1, 0.5]), BIAS))()
    weights, ids = graph(logits)
    assert torch.equal(ids, (logits * 2 + torch.from_numpy(BIAS[1])).topk(2).indices)
    torch.testing.assert_close(weights, (logits * 2).gather(1, ids).softmax(-1))


def test_padding_and_fused_shared_experts_keep_their_weights():
    steering, logits = Steering(MODEL, torch.device("cpu"), select), torch.randn(3, 8)
    steering.prepare(Tuning((1, 3), bias=BIAS))()
    tempered, biased = steering.shape(0, logits)
    weights, ids = select(0, biased)
    ids[0] = -1
    wide = torch.cat([weights, torch.ones(3, 1)], 1), torch.cat([ids, torch.full((3, 1), 8)], 1)
    result = steering.reweigh(0, *wide, tempered, biased)
    assert torch.equal(result[0], wide[0][0])
    assert (result[:, 2] == 1).all()
    torch.testing.assert_close(result[1:, :2], logits[1:].gather(1, ids[1:]).softmax(-1))


def test_a_compiled_model_is_steered_too():
    model = tiny_model(num_hidden_layers=1)
    _, steer = steered(model)
    router, hidden = routers(model)[0], torch.randn(9, 32)
    compiled = torch.compile(router, backend="eager", fullgraph=True)
    neutral = compiled(hidden)
    steer(tau=0.5, bias=BIAS[0])
    torch.testing.assert_close(compiled(hidden), router(hidden))
    assert not torch.equal(compiled(hidden)[1], neutral[1])


def test_a_copy_of_the_model_is_not_steered():
    model = tiny_model()
    plain = outputs(model)
    _, steer = steered(model)
    steer(tau=3)
    assert torch.equal(outputs(copy.deepcopy(model)), plain)


def test_a_router_whose_logits_are_out_of_reach_is_refused():
    model = tiny_model()
    router = routers(model)[1]

    def forward(hidden):
        logits = torch.einsum("th,eh->te", hidden, router.weight)
        return logits, *select(0, logits)

    router.forward = forward
    _, steer = steered(model)
    with pytest.raises(ValueError, match="layer 1's router are out of reach"):
        steer(tau=2)


def test_a_bias_is_refused_where_it_would_leak_into_the_weights():
    steering = Steering(MODEL, torch.device("cpu"), lambda row, logits: (logits * 3).softmax(-1).topk(2))
    with pytest.raises(ValueError, match="cannot be kept free of a bias"):
        steering.prepare(Tuning((1, 3), bias=BIAS))


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "minimax_m2"])
def test_the_shadow_predicts_what_the_router_then_does(family):
    model = tiny_model(family)
    scale_routers(model, 2)
    steering, steer = steered(model)
    facts = steering.model
    steer(tau=2)
    logits, *was = first_routing(model)
    in_force, bias = np.full(len(facts.layers), 2.0), np.tile(BIAS[0], (len(facts.layers), 1))
    candidates = Tuning(facts.layers, in_force), Tuning(facts.layers, in_force * 0.6, bias)
    shadow = ShadowRouter(candidates, facts, steering.select, candidates[0])
    padded, valid = torch.cat([logits, torch.randn(5, 8)]), torch.arange(37) < 32
    shadow.take([padded] + [None] * (len(facts.layers) - 1), valid)
    forecast = shadow.forecast()
    steer(tau=1.2, bias=BIAS[0])
    _, *now = first_routing(model)
    before, after = (torch.nn.functional.normalize(by_expert(*routing, 8), 1) for routing in (was, now))
    assert forecast.elbi[1][0] == pytest.approx(elbi(np.bincount(now[1].flatten(), minlength=8)), abs=1e-4)
    assert forecast.moved[1][0] == pytest.approx(float((after - before).abs().sum(1).mean() / 2), abs=1e-4)
    assert forecast.tokens[:2].tolist() == [32, 0] and np.isnan(forecast.elbi[1][1])


@pytest.mark.parametrize(
    ("value", "actions"), [("1", 3), ("tau", 1), ("tau, bias", 2), ("0", 0), ("", 0), ("false", 0)]
)
def test_only_the_setting_arms_steering(value, actions, monkeypatch):
    monkeypatch.setenv("MOESCOPE_STEERING", value)
    assert armed() == ("tau", "bias", "cooldown")[:actions]


@pytest.fixture
def recorder(folder):
    recorder = Recorder(identity(layers=(1, 3)), torch.device("cpu"), folder)
    yield recorder
    recorder.close()


def answer(recorder):
    recorder.flush()
    return published(recorder.folder)[0].reports.steering


def test_an_unarmed_engine_names_the_setting_and_can_still_pause(recorder):
    tuner = Tuner(recorder)
    tuner.apply(TuningUpdate("a", Tuning((1, 3), np.array([2.0, 2.0]))), 7)
    assert "MOESCOPE_STEERING=1" in answer(recorder).error
    assert answer(recorder).digest == ""
    tuner.apply(TuningUpdate("b", Tuning(paused=True)), 8)
    assert recorder.begin(4) is None
    assert (answer(recorder).error, answer(recorder).step) == ("", 8)


@pytest.mark.parametrize(
    "bad",
    [
        {"tau": np.array([np.nan, 1])},
        {"tau": np.array([0.0, 1])},
        {"tau": np.array([2.0])},
        {"bias": np.full((2, 8), np.inf)},
        {"bias": np.full((2, 8), np.nan)},
        {"bias": np.ones((2, 9))},
        {"tau": np.array([3.0, 3.0]), "cache_size": 4, "capacity_factor": 13},
    ],
)
def test_an_action_that_raises_leaves_the_old_settings(bad, recorder):
    knobs = {}

    def turn(name, value):
        if value == 13:
            raise RuntimeError("out of memory")
        knobs[name] = value

    steering, logits = Steering(MODEL, torch.device("cpu"), select), torch.randn(5, 8)
    tuner = Tuner(recorder, steering, setters={name: partial(turn, name) for name in ("cache_size", "capacity_factor")})
    good = Tuning((1, 3), np.array([2.0, 2.0]), cache_size=2)
    tuner.apply(TuningUpdate("a", good))
    tuner.apply(TuningUpdate("b", Tuning((1, 3), **bad)))
    assert answer(recorder).error
    assert answer(recorder).digest == good.digest
    assert torch.equal(steering.shape(0, logits)[1], logits / 2)
    assert knobs == {"cache_size": 2}
