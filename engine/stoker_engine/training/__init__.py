"""Trains an EAGLE-3 head for a model, in a process that `stoker train-draft` starts."""
