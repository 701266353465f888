"""The demo: a real trace or a real model, with a fault that can be injected."""
