"""The checks behind `stoker doctor`."""
