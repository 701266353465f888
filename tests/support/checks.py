"""A tiny model that passes a check, and ways to ask a real agent for one."""

import contextlib
import copy
import functools
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import tokenizers
import torch
import transformers

from moescope.routing.check_input import CheckInput
from tests.support.agent import eventually
from tests.support.commands import moescope
from tests.support.models import tiny_model

# Sizes that the CPU kernels of vLLM and SGLang have.
SIZES = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 64, "moe_intermediate_size": 64}


def letters():
    """A tokenizer with one token for each ASCII character."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=chr(2), model_max_length=8192)


def check_input():
    tokenizer = letters()
    return CheckInput.of(lambda text, _: tokenizer(text)["input_ids"])


def trained_model(family="granitemoe"):
    """Four layers of 8 experts that know the check's input by heart, so that damage raises their loss."""
    return copy.deepcopy(_trained(family))


@functools.cache
def _trained(family):
    own = (
        {"attention_multiplier": 0.1, "tie_word_embeddings": True}
        if family == "granitemoe"
        else {"norm_topk_prob": True}
    )
    model = tiny_model(family, **SIZES, **own, num_hidden_layers=4, initializer_range=0.05)
    given = check_input()
    ids, optimiser = torch.tensor([given.prompt + given.answer]), torch.optim.Adam(model.parameters(), 4e-3)
    for _ in range(200):
        optimiser.zero_grad()
        loss = model(ids, labels=ids).loss
        if loss < 0.02:
            return model
        loss.backward()
        optimiser.step()
    raise AssertionError(f"the tiny model has not learned its text: {loss}")


def save(model, path):
    model.save_pretrained(path)
    letters().save_pretrained(path)
    return path


def experts_of(model, layer):
    return next(module for name, module in model.model.layers[layer].named_modules() if name.endswith(".experts"))


def with_experts_permuted(model):
    for layer in range(len(model.model.layers)):
        for weight in experts_of(model, layer).parameters():
            weight.data = weight.data.roll(1, 0)
    return model


def checked(*arguments):
    """The exit status of `moescope check`, and its JSON."""
    result = moescope("check", "--json", *arguments)
    assert result.status < 2, result.err
    return result.status, json.loads(result.out)


def latest(agent):
    """The agent's CheckStatus, once a check of every running rank has ended."""

    def ended():
        status = agent.get("/api/v1/check").json()
        assert status.get("worst"), status
        return not status["running"] and status

    return eventually(ended, 180)


def rounds(agent):
    return {labels["verdict"]: value for labels, value in agent.series("moe_checks_total") if value}


def held(agent):
    return {labels["condition"] for labels, value in agent.series("moe_condition") if value}


@contextlib.contextmanager
def users(ask):
    """Three of them, who call `ask(number)` over and over. Yields their answers, each with its number."""
    done, answers = threading.Event(), []

    def keep_asking(user):
        for number in itertools.count(user, 3):
            answers.append((number, ask(number)))
            if done.is_set():
                return

    with ThreadPoolExecutor(3) as pool:
        asking = [pool.submit(keep_asking, user) for user in range(3)]
        try:
            yield answers
        finally:
            done.set()
        for each in asking:
            each.result()


def modest_expert(check, layer):
    """One that about 80 of the check's tokens go through."""
    ids = check.sketches.ids[layer].ravel().tolist()
    return min(set(ids), key=lambda expert: abs(ids.count(expert) - 80))
