import os

from alerts.__main__ import files
from moescope.exchange.writer import RankWriter
from tests.support.agent import eventually, identity, random_steps, running_agent
from tests.support.alertmanager import alertmanager
from tests.support.busy import repeating
from tests.support.nvml import FakeNvml, uuid
from tests.support.prometheus import scrape_job
from tests.support.victoriametrics import victoriametrics


def test_a_new_pod_with_old_ecc_errors_raises_nothing_and_real_faults_are_sent(folder, tmp_path):
    for name, text in files(keep_firing=False).items():
        # No warning waits, so a false one would show at once.
        (tmp_path / f"{name}.rules").write_text(text.replace(">= 600", ">= 0"))
    nvml = FakeNvml(tmp_path, gpus=1, ecc_uncorrected=2)
    own = identity(gpus=(uuid(0),))
    writer, steps = RankWriter(folder, own), random_steps(own.model)

    def step():
        writer.add(steps)
        writer.publish()

    with (
        repeating(step, pause=0.2),
        running_agent(folder, env=os.environ | nvml.env | {"MOESCOPE_CHECK__ENABLED": "false"}) as agent,
        alertmanager(tmp_path, wait="1s") as (url, received),
    ):
        eventually(lambda: agent.series("moe_gpu_ecc_errors_total") and agent.series("moe_ranks"))
        job = scrape_job("moescope", agent.url, namespace="prod", pod="a", revision="abc", team="search")
        with victoriametrics(tmp_path, [job], tmp_path / "*.rules", url) as query:
            eventually(lambda: query("count_over_time(checkpoint:moe_pods:count[1m]) >= 3"))
            assert query('increase(moe_gpu_ecc_errors_total{kind="uncorrected"}[15m]) > 0')  # unlike Prometheus
            assert not query("last_over_time(ALERTS[1m])") + query("last_over_time(instance:moe_condition:active[1m])")

            nvml.set(ecc_uncorrected=3)
            writer.reports.error = "RuntimeError: broken"
            eventually(lambda: query("up") and len(received["slack"]) >= 2)
            assert {rule["health"] for rule in query.rules()} == {"ok"}
    ecc, hook = sorted((body["attachments"][0]["text"] for body in received["slack"][:2]), reverse=True)
    assert ecc.startswith("Uncorrected ECC error: GPU 0 of a")
    assert hook.startswith("Hook down: 100% of the pods of test, in revision abc")
    assert "Pods: a." in hook and "kubectl -n prod exec a -c moescope -- moescope doctor" in hook
