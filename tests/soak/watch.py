"""What a gateway, an open page and real Prometheus see of the pods."""

import json
from collections import Counter

import httpx

from alerts.__main__ import RULES
from tests.support.agent import parse
from tests.support.prometheus import prometheus

PAGE = ["/healthz", "/api/v1/status", "/api/v1/heatmap", "/api/v1/check", "/api/v1/gateway"]
# The tiny model's experts are very uneven, so a placement that was not planned for them does deserve this warning.
DESERVED = "device_imbalance"


class Watcher:
    """Call `look` again and again."""

    def __init__(self, pods):
        self.scrapes, self.complaints = 0, []
        self._pods, self._shown, self._checks = pods, Counter(), {}

    @property
    def checks(self):
        """Rounds by their verdict, of all the agents that there have been."""
        return sum(self._checks.values(), Counter())

    def look(self):
        for pod in list(self._pods):
            if (agent := pod.agent) is None:
                continue
            try:  # The agent's own client may be closed at any time.
                with httpx.Client(base_url=agent.url, timeout=60, trust_env=False, verify=False) as http:
                    samples = parse(http.get("/metrics").text)
                    answers = {path: http.get(path).status_code for path in PAGE if self._shown[pod]}
            except httpx.TransportError:
                continue
            if agent is pod.agent:
                self._judge(pod, agent, samples, answers)

    def _judge(self, pod, agent, samples, answers):
        def series(wanted):
            return [(labels, value) for name, labels, value in samples if name == wanted and value]

        tokens, shown = {value for _, value in series("moe_tokens_total")} or {0}, self._shown[pod]
        alarms = {own["condition"] for own, _ in series("moe_condition") if own["severity"] != "info"} - {DESERVED}
        checks = {
            f"a total went from {shown} to {tokens}": shown <= min(tokens) == max(tokens) <= pod.asked,
            f"a false alarm: {alarms}": not alarms,
            f"a route failed: {answers}": set(answers.values()) <= {200},
        }
        self.complaints += [f"{pod.name}: {complaint}" for complaint, holds in checks.items() if not holds]
        self._shown[pod], self.scrapes = min(tokens), self.scrapes + 1
        if rounds := Counter({labels["verdict"]: int(value) for labels, value in series("moe_checks_total")}):
            self._checks[agent.process.pid] = rounds


class Prometheus:
    """With the project's rules. It finds the pods as it would in Kubernetes."""

    def __init__(self, home, stack):
        self._targets = home / "targets.json"
        self.discover([])
        job = {"job_name": "moescope", "file_sd_configs": [{"files": [str(self._targets)], "refresh_interval": "2s"}]}
        self.query = stack.enter_context(prometheus(home, [job], "3s", rule_files=[f"{RULES}/*.yaml"]))

    def discover(self, pods):
        """Each pod is a revision of its own, so that the rules for rollouts compare it with the one before."""
        groups = [
            {"targets": [pod.address], "labels": {"namespace": "prod", "pod": name, "revision": name}}
            for pod in pods
            for name in [f"chat-{pod.name}"]
        ]
        (draft := self._targets.with_suffix(".new")).write_text(json.dumps(groups))
        draft.replace(self._targets)

    def ever(self, series, label):
        """The label's values in those of the series that have been above 0."""
        return {labels[label] for labels, _ in self.query(f"max_over_time({series}[1d]) > 0")}
