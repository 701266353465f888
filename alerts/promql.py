"""PromQL that the rules and the dashboards share."""

# One agent. On a plain host all but `instance` are empty, and so match each other. The last two tell no agents apart,
# and are here so that every sum over an agent's series keeps them.
POD = "namespace, pod, instance, revision, team"
ENGINE = "namespace, model, engine"
ENGINE_IN_POD = f"{POD}, model, engine"


def relabelled(series: str, label: str, source: str, pattern: str = "(.+)") -> str:
    """Copies the pattern's first group from `source` to `label`, in the series where it matches."""
    return f'label_replace({series}, "{label}", "$1", "{source}", "{pattern}")'


def grew(counter: str, minutes: int) -> str:
    """The counters that have grown lately. In VictoriaMetrics, `increase` takes a new series' first value as growth."""
    return f"last_over_time({counter}[{minutes}m]) > min_over_time({counter}[{minutes}m])"


def by_host(series: str) -> str:
    """Adds `host`, on which an agent matches the engine beside it: the pod, or else the address without its port."""
    return relabelled(relabelled(series, "host", "instance", "(.+):[0-9]+"), "host", "pod")


def with_checkpoint(series: str, info: str = "moe_model_info") -> str:
    """Adds `checkpoint` to an engine's series."""
    return f"{series} * on ({ENGINE_IN_POD}) group_left (checkpoint) group by ({ENGINE_IN_POD}, checkpoint) ({info})"
