"""Live placement: has the engine move its experts, when a person asks or when that is worth the copies."""
