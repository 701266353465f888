"""The checks behind `moescope doctor`."""
