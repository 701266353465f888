"""PromQL for the pods that a dashboard's variables select."""

from __future__ import annotations

from alerts.promql import POD, relabelled

# On a plain host the first two variables have no values, and so match series without those labels.
AGENTS = 'namespace=~"$namespace", pod=~"$pod", instance=~"$instance"'


def of(metric: str, *matchers: str) -> str:
    """A metric that has a `model` label."""
    return metric + "{" + ", ".join((AGENTS, 'model=~"$model"', *matchers)) + "}"


def of_agents(metric: str, *matchers: str) -> str:
    """A metric that has none."""
    return metric + "{" + ", ".join((AGENTS, *matchers)) + "}"


def beside_model(series: str) -> str:
    """Narrows series without a `model` label to the pods of the chosen models."""
    return f"({series} and on ({POD}) {of('moe_model_info')})"


def rate(series: str) -> str:
    return f"rate({series}[$__rate_interval])"


def named(series: str) -> str:
    """Puts the pod's name in `instance`, where there is a pod."""
    return relabelled(series, "instance", "pod")


def quantile(share: float, buckets: str, by: str) -> str:
    """An idle engine leaves a gap, where it would give NaN."""
    return f"histogram_quantile({share}, sum by (le, {by}) ({buckets})) >= 0"
