"""Puts the agent's placement in the place of the balancing policy, in any engine that can move its experts."""
