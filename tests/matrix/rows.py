"""The features, and a few fleets among which every two of them meet."""

from typing import NamedTuple

import covertable

SEED = 32  # of those tried, it needs the fewest rows
FACTORS = {
    "cache": ["ordinary", "latent", "chunked"],
    "kv_dtype": ["float32", "float8"],
    "layout": ["single", "tp2", "pp2", "ep2"],
    "transport": ["mixed", "tcp", "mooncake"],  # mixed workers hand no prompt off
    "tier": ["device", "host", "disk", "cluster"],
    "proposer": ["plain", "ngram", "draft", "eagle"],
    "grammar": ["free", "schema"],
    "input": ["text", "image"],
    "disturbance": ["calm", "role", "drain", "crash", "reload"],
}
# No such model exists. Each has a test of its refusal.
REFUSED = [{"cache": "chunked", "input": "image"}, {"cache": "ordinary", "input": "image", "layout": "ep2"}]


class Row(NamedTuple):
    cache: str
    kv_dtype: str
    layout: str
    transport: str
    tier: str
    proposer: str
    grammar: str
    input: str
    disturbance: str

    def __str__(self):
        return "-".join(self)


SLICE = [
    Row("latent", "float32", "pp2", "mooncake", "disk", "eagle", "schema", "image", "drain"),
    Row("chunked", "float32", "single", "tcp", "host", "draft", "free", "text", "role"),
]


def pairwise_rows(seed=SEED):
    """They begin with `SLICE`."""
    constraints = [
        {"operator": "or", "conditions": [{"operator": "ne", "left": name, "value": each[name]} for name in each]}
        for each in REFUSED
    ]
    presets = [row._asdict() for row in SLICE]
    return [Row(**row) for row in covertable.make(FACTORS, salt=str(seed), constraints=constraints, presets=presets)]
