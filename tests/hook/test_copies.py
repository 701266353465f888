import copy
import functools
import gc
import io
import multiprocessing
import pickle
import subprocess
import sys
import threading
import weakref

import cloudpickle
import pytest
import torch

import moescope
from tests.support.agent import MOESCOPE
from tests.support.models import left_padded, published, tiny_model

BATCH = left_padded([5, 2])


def saved_and_loaded(model):
    torch.save(model, saved := io.BytesIO())
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "cloudpickle": lambda model: pickle.loads(cloudpickle.dumps(model)),
    "torch.save": saved_and_loaded,
}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def attributes(model):
    return [set(vars(module)) for module in model.modules()], {type(weight) for weight in model.parameters()}


@pytest.mark.parametrize("cache_size", [None, 2])
@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_is_plain_and_does_not_keep_the_original_alive(copier, cache_size, folder):
    model = tiny_model()
    expected, plain = model(**BATCH).logits, attributes(model)
    with moescope.attach(model, folder.root, cache_size=cache_size):
        twin = COPIERS[copier](model)
        assert attributes(twin) == plain
        assert torch.equal(twin(**BATCH).logits, expected)
        assert torch.equal(model(**BATCH).logits, expected)
    assert published(folder)[0].totals.tokens[0] == 7
    weights = [weakref.ref(weight) for weight in model.parameters()]
    del model
    gc.collect()
    assert not [weight for weight in weights if weight() is not None]


def doubled(module, *args, **kwargs):
    return 2 * module._old_forward(*args, **kwargs)


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_keeps_what_another_library_has_wrapped(copier, first, folder):
    def wrap():  # As accelerate does.
        experts._old_forward = experts.forward
        experts.forward = functools.update_wrapper(functools.partial(doubled, experts), experts.forward)

    model = tiny_model("mixtral")
    experts = model.model.layers[0].mlp.experts
    first and wrap()
    with moescope.attach(model, folder.root):
        first or wrap()
        assert torch.equal(COPIERS[copier](model)(**BATCH).logits, model(**BATCH).logits)
    assert published(folder)[0].totals.tokens[0] == 7


def test_a_cached_model_can_be_copied_while_it_serves(folder):
    model, done = tiny_model(), threading.Event()
    model(**BATCH)
    plain = attributes(model)
    server = threading.Thread(target=lambda: [model(**BATCH) for _ in iter(done.is_set, True)])
    with moescope.attach(model, folder.root, cache_size=2):
        server.start()
        try:
            assert all(attributes(copy.deepcopy(model)) == plain for _ in range(20))
        finally:
            done.set()
            server.join()


def test_a_spawned_worker_gets_a_plain_model_and_the_original_runs_on(folder):
    models = [tiny_model(), tiny_model()]
    expected = models[0](**BATCH).logits
    with (
        moescope.attach(models[0], folder.root),
        moescope.attach(models[1], folder.root, cache_size=2),
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        for model in models:
            assert torch.equal(pool.apply(model.requires_grad_(False), (), BATCH).logits, expected)
            assert torch.equal(model(**BATCH).logits, expected)
    assert [state.totals.tokens[0] for state in published(folder)] == [7, 7]


SENDER = """
import os, pickle, sys, cloudpickle, torch
from tests.support.models import left_padded, tiny_model

batch, sent = left_padded([5, 2]), []
for size in ("", "2"):
    os.environ["MOESCOPE_CACHE_SIZE"] = size
    model = tiny_model("mixtral").requires_grad_(False)
    model.save_pretrained(sys.argv[1])
    states = torch.ones(3, 32)
    router = model.model.layers[0].mlp.gate
    model(**batch)
    calls = [
        (model, (), batch), (model.__call__, (), batch), (model.model.forward, (), batch),
        (model.generate, (), batch | {"max_new_tokens": 2}), (router.forward, (states,), {}),
    ]
    for dumps in (pickle.dumps, cloudpickle.dumps):
        sent += [(dumps(call), args, kwargs, call(*args, **kwargs)[0]) for call, args, kwargs in calls]
with open(sys.argv[1] + "/sent", "wb") as file:
    pickle.dump((sent, cloudpickle.dumps(type(model).from_pretrained)), file)
"""
RECEIVER = """
import pickle, sys, torch
sys.modules["moescope"] = None
with open(sys.argv[1] + "/sent", "rb") as file:
    sent, from_pretrained = pickle.load(file)
print([torch.equal(pickle.loads(call)(*args, **kwargs)[0], expected) for call, args, kwargs, expected in sent])
print(type(pickle.loads(from_pretrained)(sys.argv[1])).__name__)
"""


def test_under_run_a_model_and_its_methods_can_be_sent_to_a_python_without_moescope(folder, tmp_path):
    run = [*MOESCOPE, "run", "--dir", folder.root, "--listen", "127.0.0.1:0", "--"]
    subprocess.run([*run, sys.executable, "-c", SENDER, tmp_path], check=True)
    assert [state.reports.cache is not None for state in published(folder) if state.totals.tokens[0]] == [False, True]
    received = subprocess.run([sys.executable, "-c", RECEIVER, tmp_path], stdout=subprocess.PIPE, text=True)
    assert received.stdout.splitlines() == [str([True] * 20), "MixtralForCausalLM"]
