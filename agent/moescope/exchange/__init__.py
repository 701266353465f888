"""The folder through which the engine and the agent talk, both ends."""
