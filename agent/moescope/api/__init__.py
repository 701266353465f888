"""What the HTTP API takes and gives. Plain dataclasses, so that commands can use them and still start quickly."""
