"""Predicts what a split of workers would do, and decides on one. It opens no socket and reads no clock."""
