"""How a model is divided among ranks, and what each then needs. It works from a config alone, without torch."""
