"""Prometheus rules. `python -m alerts` writes them to alerts/rules/."""
