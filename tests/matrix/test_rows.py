from itertools import combinations, product

import pytest

from matrix.models import write_model
from matrix.rows import FACTORS, REFUSED, SEED, SLICE, Row, pairwise_rows
from support.fleet import stoker


def pairs_in(rows):
    return {pair for row in rows for pair in combinations(zip(FACTORS, row, strict=True), 2)}


def is_refused(row):
    return any(each.items() <= row._asdict().items() for each in REFUSED)


@pytest.mark.parametrize("seed", [SEED, SEED + 1])
def test_every_pair_that_can_work_is_in_a_row(seed):
    rows, every = pairwise_rows(seed), [Row(*values) for values in product(*FACTORS.values())]
    assert pairs_in(every) - pairs_in(rows) == {(("cache", "chunked"), ("input", "image"))}
    assert not any(map(is_refused, rows))
    assert rows[: len(SLICE)] == SLICE and rows == pairwise_rows(seed) != pairwise_rows(seed + 1)


def refusal(tmp_path, model, *flags):
    refused = stoker("up", "--headless", "--model", model, *flags, "--port", 0, "--state-dir", tmp_path)
    assert refused.returncode == 1 and not list(tmp_path.glob("nodes/*/*.log"))
    return refused.stderr


def test_expert_parallelism_for_the_ordinary_model_that_takes_images_is_refused_at_start(variants, tmp_path):
    model = write_model(variants, SLICE[0]._replace(cache="ordinary", input="image"))
    assert "the model has no experts. TP2 works: --tp 2" in refusal(tmp_path, model, "--ep", 2)


def test_a_draft_with_a_chunked_cache_is_refused_at_start(variants, tmp_path):
    model = write_model(variants, SLICE[0]._replace(cache="chunked", input="text"))
    assert "a model with chunked attention cannot be a draft" in refusal(tmp_path, model, "--speculate", model)
