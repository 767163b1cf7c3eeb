"""The parts of a screen, each a function from figures and a size to lines."""
