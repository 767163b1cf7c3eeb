"""Structured output: schemas become grammars in a gateway, and grammars become token masks in a worker."""
