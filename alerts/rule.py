"""The three shapes of alert: a fault in some of a model's pods, the same after a delay, and a fault in one GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from alerts.promql import POD
from alerts.thresholds import GAP_MINUTES, WARN_MINUTES

Rule = dict[str, Any]

ACTIVE = "instance:moe_condition:active"
SINCE = "instance:moe_condition:since"
MODEL = ("namespace", "model", "team")  # The pods that an alert's share is of.
SERVING = "moe_ranks > 0"
AGENTS = 'up{job="moescope"}'


@dataclass(frozen=True)
class Step:
    """The next command, as a template in which `.` is the labels of an affected pod."""

    in_pod: str
    on_host: str

    def template(self, labels: str) -> str:
        return (
            "{{ with " + labels + " }}{{ if .pod }}" + self.in_pod + "{{ else }}" + self.on_host + "{{ end }}{{ end }}"
        )


def kubectl(verb: str, rest: str = "") -> str:
    return f"kubectl -n {{{{ .namespace }}}} {verb} {{{{ .pod }}}} {rest}".strip()


def run(command: str) -> Step:
    return Step(kubectl("exec", f"-c moescope -- {command}"), f"On {{{{ .instance }}}}: {command}")


STATUS = run("moescope status")
DOCTOR = run("moescope doctor")


@dataclass(frozen=True)
class Alert:
    name: str
    title: str
    description: str
    step: Step = STATUS
    severity: str = "warning"

    def across_pods(self, affected: Callable[[str], str], among: str = SERVING, minutes: int = 0) -> Rule:
        """One alert for each revision of a model, however many pods it has.

        Its value is the share of the model's pods affected. `affected` gives their query, with more label matchers
        spliced in.
        """
        labels = (*MODEL, "revision")
        return self.naming_pods(share(affected(""), among, labels), affected, labels, minutes)

    def naming_pods(self, expr: str, affected: Callable[[str], str], labels: Sequence[str], minutes: int) -> Rule:
        """An alert whose `expr` is a share of pods with these labels, and whose text names the affected ones."""
        here = affected("".join(f", {label}=%q" for label in labels))
        pods = lookup(here, labels) + ' | sortByLabel "instance"'
        checkpoints = lookup(f"count by (checkpoint) (moe_model_info and on ({POD}, model) {here})", labels)
        return self._rule(
            expr,
            minutes,
            "{{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}"
            "{{ with $labels.revision }}, in revision {{ . }}{{ end }}",
            "\nPods:{{ range $i, $pod := "
            + pods
            + " }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}"
            "{{ else if eq $i 3 }} and more{{ end }}{{ end }}."
            "{{ range " + checkpoints + ' | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }}'
            " Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}",
            "{{ with " + pods + " }}" + self.step.template("(first .).Labels") + "{{ end }}",
        )

    def once_lasting(self, condition: str, among: str = SERVING, minutes: int = WARN_MINUTES) -> Rule:
        """The delay is counted in each pod. A `for` on the model would add up the starts of a rolling update."""
        return self.across_pods(
            lambda more: f'time() - {SINCE}{{condition="{condition}"{more}}} >= {minutes * 60}', among
        )

    def per_gpu(self, gpus: str, minutes: int = 0) -> Rule:
        """Until its engine has named its GPUs, an agent also reports its neighbours', so those do not count."""
        return self._rule(
            f"max by ({POD}, gpu, uuid) ({gpus})\nand on ({POD}) moe_model_info",
            minutes,
            "GPU {{ $labels.gpu }} of {{ or $labels.pod $labels.instance }}",
            "",
            self.step.template("$labels"),
        )

    def _rule(self, expr: str, minutes: int, subject: str, detail: str, step: str) -> Rule:
        return {
            "alert": self.name,
            "expr": expr,
            **({"for": f"{minutes}m"} if minutes else {}),
            "keep_firing_for": f"{GAP_MINUTES}m",
            "labels": {"severity": self.severity},
            "annotations": {
                "summary": f"{self.title}: {subject}",
                "description": self.description + detail,
                "next_step": step,
            },
        }


def record(name: str, expr: str) -> Rule:
    return {"record": name, "expr": expr}


def active(pods: str, condition: str | None = None) -> Rule:
    """Records the pods in which a condition holds now, for `Alert.once_lasting`."""
    rule = record(ACTIVE, f"group by ({POD}, model, condition) (\n  " + pods.replace("\n", "\n  ") + "\n)")
    return rule | ({"labels": {"condition": condition}} if condition else {})


def threshold(name: str) -> str:
    """The right-hand side of a comparison with each agent's own setting."""
    return f'on ({POD}) group_left () max by ({POD}) (moe_threshold{{name="{name}"}})'


def share(affected: str, among: str, labels: Sequence[str] = MODEL) -> str:
    """The affected pods with each value of `labels`, over all the pods of their model."""
    everyone = _count(f"{among} or {affected}", MODEL)
    return f"{_count(affected, labels)}\n/ on ({', '.join(MODEL)}) group_left ()\n{everyone}"


def _count(pods: str, labels: Sequence[str]) -> str:
    return f"count by ({', '.join(labels)}) (group by ({POD}, model) ({pods}))"


def lookup(query: str, labels: Sequence[str] = ("namespace", "model")) -> str:
    """A template's pipeline that runs the query, with these labels of the alert for its %q."""
    # %q quotes the labels, so no model name can break out of the query.
    return f"printf `{query}` {' '.join(f'$labels.{label}' for label in labels)} | query"
