"""The monitoring itself. None of this stops an engine from serving, so none of it pages."""

from __future__ import annotations

from alerts.promql import ENGINE_IN_POD, POD, grew
from alerts.rule import AGENTS, DOCTOR, Alert, Rule, Step, active, kubectl, run
from alerts.thresholds import COVERAGE, EVENT_MINUTES, MISSING_HOOK_MINUTES

_LOGS = Step(kubectl("logs", "-c moescope"), "On {{ .instance }}: read the log of moescope agent")
_UNINJECTED = 'up{job="moescope-uninjected"}'


def rules() -> list[Rule]:
    return [
        active(f"{AGENTS} == 0", "agent_down"),
        Alert(
            "MoeAgentDown", "Agent down", "Prometheus cannot scrape the agent, so no fault would be reported.", _LOGS
        ).once_lasting("agent_down", AGENTS),
        active(_UNINJECTED, "not_injected"),
        Alert(
            "MoePodNotInjected",
            "No sidecar",
            "Labelled pods started without the sidecar. Read the webhook's log, then restart them.",
            Step(kubectl("describe pod"), "Read the log of the moescope webhook"),
        ).once_lasting("not_injected", f"{AGENTS} or {_UNINJECTED}"),
        # An idle engine has a heartbeat, and one that has been stopped has no ranks.
        active("moe_hook_up == 0 and moe_ranks > 0", "hook_down"),
        Alert("MoeHookDown", "Hook down", "The engine runs, but a rank has stopped recording.", DOCTOR).once_lasting(
            "hook_down"
        ),
        # On a plain host the agent outlives engines that were stopped on purpose. In a pod it does not.
        active(
            f'{AGENTS} == 1\nunless on ({POD}) moe_ranks > 0\nunless on ({POD}) moe_model_info{{pod=""}}',
            "hook_missing",
        ),
        Alert("MoeHookMissing", "No hook", "No engine publishes to the agent.", DOCTOR).once_lasting(
            "hook_missing", AGENTS, MISSING_HOOK_MINUTES
        ),
        active(f"moe_coverage_ratio < {COVERAGE}\nunless on ({ENGINE_IN_POD}) moe_hook_paused == 1", "coverage"),
        Alert(
            "MoeCoverageIncomplete", "Incomplete coverage", "Some tokens or layers bypass the hook.", DOCTOR
        ).once_lasting("coverage"),
        # gpu.py has the alerts for GPUs that cannot be read.
        active('moe_collector_success{collector!="gpu"} == 0', "collector_failing"),
        Alert("MoeCollectorFailing", "Collector failing", "Some metrics are missing.", _LOGS).once_lasting(
            "collector_failing", AGENTS
        ),
        active("moe_agent_settings_valid == 0", "settings_invalid"),
        Alert("MoeSettingsInvalid", "Invalid settings", "The agent ignores its settings file.", _LOGS).once_lasting(
            "settings_invalid", AGENTS
        ),
        active(grew('moe_actions_total{outcome=~"failed|rolled_back"}', EVENT_MINUTES), "action_failed"),
        Alert(
            "MoeActionFailed",
            "Action failed",
            "An action raised an error or missed its predicted effect. The earlier settings are in force.",
            run("rebalance --status"),
        ).once_lasting("action_failed", minutes=0),
    ]
