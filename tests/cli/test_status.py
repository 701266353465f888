from moescope.api.check import CheckReport, CheckStatus
from moescope.cli.status.check import check_lines
from moescope.exchange.writer import RankWriter
from tests.support.agent import eventually, identity, random_steps, running_agent
from tests.support.commands import moescope
from tests.support.stand_in_vllm import PATIENT, await_verdict, stand_in_vllm


def test_status_shows_each_check_and_claims_no_more_than_is_known(folder):
    def shows(words):
        def text():
            shown = " ".join(moescope("status", "--dir", folder.root).out.split())
            assert words in shown and "Healthy" not in shown, shown
            return shown

        return eventually(text)

    writer = RankWriter(folder, identity(range(8)))
    with running_agent(folder, env=PATIENT) as agent, stand_in_vllm(folder, writer) as engine:
        assert "Idle." in shows("unknown, loss 2.000. Nothing was found")
        engine.damaged_row = 3
        await_verdict(agent, "broken")
        text = shows("broken, loss 5.000 (reference 2.000).")
        assert "critical model_broken" in text and text.count("It starts in layer 3") == 1
        engine.damaged_row = None
        await_verdict(agent, "same")
        assert "critical" not in shows("same, loss 2.000")


def test_healthy_routing_does_not_hide_a_check_without_a_verdict(folder):
    who = identity()
    writer = RankWriter(folder, who)
    with running_agent(folder, env=PATIENT) as agent, stand_in_vllm(folder, writer):
        await_verdict(agent, "unknown", ask=False)
        writer.add(random_steps(who.model, 32, 512))
        writer.publish()
        words = "Learning. No fault was found so far"
        eventually(lambda: words in moescope("status", "--dir", folder.root).out)


def test_replicas_a_problem_and_a_note_each_get_a_line():
    same = CheckReport("same", "As it was.", loss=2, reference_loss=2.001, replica=0)
    broken = CheckReport("broken", "Not finite.", reference_loss=2.001, replica=1)
    check = CheckStatus(broken, [same, broken], 1200, "the engine is paused", False, True, "It will not survive.")
    assert [text for text, _ in check_lines(check)] == [
        "Check, 1,200 s ago: broken.",
        "  Replica 0: same, loss 2.000 (reference 2.001).",
        "  Replica 1: broken.",
        "Checks do not run: the engine is paused",
        "It will not survive.",
    ]
