"""The rules behind the conditions, one file for each family."""
