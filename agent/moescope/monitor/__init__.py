"""What the agent knows: merged ranks, windows, baselines, conditions and the control loop."""
