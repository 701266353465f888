"""Where things are mounted in an injected pod. The chart writes the same paths into the agent's settings."""

EXCHANGE = "/run/moescope"
FILES = "/etc/moescope-files"
HOOK = "/opt/moescope-hook"
HOOK_SITE = f"{HOOK}/site"
SCRATCH = "/run/moescope-sidecar"
SETTINGS = "/etc/moescope"
STATE = "/var/lib/moescope"
