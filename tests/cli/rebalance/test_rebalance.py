import json
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import moescope
from moescope.cli.rebalance import main
from moescope.cli.rebalance.text import parse_duration, parse_layers
from moescope.offline.pretrained import load_pretrained
from tests.support.agent import eventually, running_agent
from tests.support.control import outputs, rebalance, scale_routers, serving, uneven_model
from tests.support.models import GRANITE


@pytest.fixture
def run(monkeypatch, capsys):
    """`rebalance` in this process: its exit status, and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rebalance", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, "".join(capsys.readouterr())

    return run


@torch.no_grad()
def traffic(model):
    model(torch.randint(3, 128, (4, 64)))


def test_a_session_against_a_live_agent(folder, run, tmp_path):
    model, at, saved = uneven_model(), ("--dir", folder.root, "--wait", 60), tmp_path / "bias.json"
    plain = outputs(model)
    with running_agent(folder) as agent, moescope.attach(model, folder.root):
        eventually(lambda: agent.value("moe_action_pending") == 0)
        status, text = run("--dir", folder.root, "--tau", 0.95, "--wait", 1)
        assert (status, text.startswith("Pending: not in force")) == (3, True)
        assert "Pending: tau 0.95" in run(*at, "--status")[1]

        with serving(lambda: traffic(model)):
            status, text = run(*at, "--tau", 0.5, "--layers", "0-1", "--ttl", "10m")
            assert status == 0
            assert "In force: tau 0.5 in layers 0-1. Acknowledged by 1 of 1 rank. It lapses after 600 s." in text
            assert all(word in text for word in ("before", "after", "ELBI", "entropy"))
            assert run(*at, "--reset")[0] == 0
            assert "Routing weight moved" in run(*at, "--bias", 0.2, "--dry-run")[1]
            assert torch.equal(outputs(model), plain)

            assert run(*at, "--bias", 0.2, "--save-bias", saved)[0] == 0
            assert np.abs(json.loads(saved.read_text())["bias"]).max() == 0.2
            biased = outputs(model)
            assert run(*at, "--reset")[0] == 0
            assert json.loads(run(*at, "--load-bias", saved, "--json")[1])["state"] == "done"
            assert torch.equal(outputs(model), biased)

        status, text = run(*at, "--capacity-factor", 2)
        assert (status, "never drops" in text) == (2, True)
        assert "none (frozen)" in run(*at, "--freeze", "--status")[1]
        assert agent.value("moe_actions_total", action="bias", outcome="applied") == 2

        for method, path, body in [("POST", "actions", {"reset": True}), ("PUT", "freeze", {"frozen": False})]:
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                answer = agent.http.request(method, f"/api/v1/control/{path}", json=body, headers=headers)
                assert answer.status_code == 401
        assert "refused the token" in run("--url", agent.url, "--reset")[1]
        assert (agent.value("moe_controller_frozen"), agent.value("moe_router_bias_bound")) == (1, 0.2)
        headers = {"Authorization": f"Bearer {agent.token}", "Content-Type": "application/json"}
        answer = agent.http.post("/api/v1/control/actions", content='{"tau": NaN}', headers=headers)
        assert (answer.status_code, "from 0.1 to 10" in answer.text) == (400, True)


def test_the_engine_returns_to_neutral_when_the_agent_is_killed(folder, monkeypatch):
    monkeypatch.setenv("MOESCOPE_CONTROLLER__LEASE_SECONDS", "3")
    model = uneven_model()
    plain = outputs(model)
    with (
        running_agent(folder, "--profile", "fixed", "--auto", "tau,bias") as agent,
        moescope.attach(model, folder.root),
        serving(lambda: traffic(model)),
    ):
        eventually(lambda: not torch.equal(outputs(model), plain))
        agent.process.kill()
        eventually(lambda: torch.equal(outputs(model), plain))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        *[(f"--tau {value}", "from 0.1 to 10") for value in ("nan", "0", "-1", "11", "inf", "hot")],
        ("--bias 0", "from 0.001 to 3"),
        ("--bias nan", "from 0.001 to 3"),
        ("--cache-size 0", "from 1 to"),
        ("--capacity-factor -2", "from 0.1 to 64"),
        ("--tau 2 --ttl 0s", "from 1 to"),
        ("--tau 2 --ttl soon", "such as 90s"),
        ("--tau 2 --layers 5-3", "such as 3,10-12"),
        ("--load-bias missing.json", "missing.json"),
        ("--dry-run", "need something to change"),
        ("--json", "give --tau"),
        ("--model m evaluate --prompts p", "something to evaluate"),
        ("evaluate --model m --prompts p --tau 0", "from 0.1 to 10"),
        ("evaluate --model m --prompts p", "something to evaluate"),
    ],
)
def test_bad_input_is_refused_in_one_line(arguments, reason, run, folder, monkeypatch):
    monkeypatch.setenv("MOESCOPE_DIR", str(folder.root))
    status, text = run(*arguments.split())
    assert (status, len(text.splitlines())) == (2, 1)
    assert reason in text


def test_durations_and_layer_lists():
    assert [parse_duration(text) for text in ("90", "1.5s", "1h30m", "2d")] == [90, 1.5, 5400, 172800]
    assert parse_layers("3, 10-12,3") == [3, 10, 11, 12]


def test_the_command_starts_without_numpy():
    code = "import sys, moescope.cli.rebalance; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_evaluate_measures_what_the_model_really_loses(run, tmp_path):
    model, ids = uneven_model(), torch.randint(3, 128, (8, 60))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(at): at for at in range(128)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    prompts, saved = tmp_path / "prompts.jsonl", tmp_path / "bias.json"
    prompts.write_text("\n".join(json.dumps({"text": " ".join(map(str, row))}) for row in ids.tolist()))
    given = ("evaluate", "--model", tmp_path, "--prompts", prompts, "--device", "cpu")

    def figures(*arguments):
        text = run(*given, *arguments, "--json")[1]
        return json.JSONDecoder().raw_decode(text)[0].values()

    neutral, cold = figures("--tau", 0.5)
    with torch.no_grad():
        before = model(ids, labels=ids)
        scale_routers(model, 2)
        after = model(ids, labels=ids)
    p, q = (each.logits[:, :-1].log_softmax(-1) for each in (before, after))
    assert neutral["perplexity"] == pytest.approx(float(before.loss.exp()), 1e-4)
    assert cold["perplexity"] == pytest.approx(float(after.loss.exp()), 1e-4)
    assert cold["divergence"] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), 1e-3)

    neutral, biased = figures("--bias", 0.5, "--save-bias", saved)
    assert (biased["elbi"] > neutral["elbi"] + 0.1, biased["tokens"]) == (True, 4 * 59)
    assert "Change in perplexity" in run(*given, "--load-bias", saved)[1]


@pytest.mark.granite
def test_tau_takes_effect_on_live_granite_and_reset_restores_it_exactly(folder):
    model, _ = load_pretrained(GRANITE, device="cpu")

    @torch.no_grad()
    def step():
        return model(torch.tensor([[589, 2575]])).logits

    plain = step()
    with running_agent(folder) as agent, moescope.attach(model, folder.root), serving(step) as results:
        eventually(lambda: results and agent.value("moe_action_pending") == 0)
        for arguments, same in ((("--tau", 0.95), False), (("--reset",), True)):
            done = rebalance("--dir", folder.root, "--wait", 120, *arguments)
            assert done.returncode == 0, done.stderr
            assert "Acknowledged by 1 of 1 rank" in done.stdout
            served = len(results)
            assert torch.equal(eventually(lambda served=served: results[served:])[0], plain) == same
