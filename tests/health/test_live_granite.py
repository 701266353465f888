import pytest

from tests.support.agent import running_agent
from tests.support.live_granite import LiveGranite


@pytest.mark.granite
def test_live_granite_pages_for_faults_and_not_for_a_repeated_token(folder):
    with running_agent(folder) as agent:
        granite = LiveGranite(agent, folder, layers=5)
        with granite.handle:
            assert granite.ask(" the" * 2048, tokens=2048) == set()
            assert agent.get("/api/v1/gateway").json()["status"] == "ok"
            assert granite.tokens_until(bool) is None

            with granite.scaled(2):
                assert granite.tokens_until(lambda held: held == {"entropy_shift"})
            assert granite.tokens_until(lambda held: not held)

            learned = agent.value("moe_baseline_tokens")
            with granite.permuted():
                assert granite.tokens_until(lambda held: "model_suspect" in held, limit=2048)
                assert all("model_suspect" in granite.ask() for _ in range(5))
                assert agent.value("moe_baseline_tokens") <= learned + 1024
            assert granite.tokens_until(lambda held: not held)

            with granite.scaled(float("nan"), slice(2, 3)):
                assert granite.tokens_until(lambda held: "nonfinite_logits" in held)
                assert agent.get("/api/v1/gateway").status_code == 503
            assert granite.tokens_until(lambda held: not held)
            assert agent.get("/api/v1/gateway").status_code == 200
