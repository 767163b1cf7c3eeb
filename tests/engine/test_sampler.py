import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from stoker_core.protocol import Sampling
from stoker_core.scheduling.plan import Joined
from stoker_engine.sampler import Sampler
from stoker_kernels.select import select_kernels

KERNELS = select_kernels(torch.device("cpu"), 1).kernels
VOCAB_SIZE = 24
LOGITS = torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(0)) * 1.5
DRAWS = 20_000
CHI_SQUARE_LIMIT = 60  # 23 degrees of freedom pass it by chance once in 25,000


def sampler_with(*settings, token_ids=(0,), prompt_length=1):
    sampler = Sampler(KERNELS, len(settings), VOCAB_SIZE, torch.device("cpu"))
    for slot, sampling in enumerate(settings):
        sampler.join(Joined(slot, sampling, list(token_ids), prompt_length))
    return sampler


def draw(sampler, slots, positions, logits=LOGITS):
    return [each.token_ids[0] for each in sampler.sample(logits.repeat(len(slots), 1), slots, positions).read()]


def chi_square(token_ids, probabilities):
    counts, expected = torch.bincount(torch.tensor(token_ids), minlength=VOCAB_SIZE), probabilities * len(token_ids)
    assert counts[expected == 0].sum() == 0, "a token that was cut off was drawn"
    return ((counts - expected) ** 2 / expected)[expected > 0].sum()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.6, 0, 0.9), (1.7, 9, 1.0), (1.3, 8, 0.7)]
)
def test_draws_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(temperature)(None, LOGITS[None])
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or VOCAB_SIZE)(None, scores))
    sampler = sampler_with(Sampling(temperature, top_p, top_k, seed=1))
    token_ids = draw(sampler, [0] * DRAWS, range(DRAWS))
    assert chi_square(token_ids, scores.softmax(1)[0]) < CHI_SQUARE_LIMIT
    assert chi_square(token_ids, (scores * 1.3).softmax(1)[0]) > CHI_SQUARE_LIMIT, "the test can tell"


def test_seeds_are_independent_at_one_position():
    sampler = sampler_with(*(Sampling(seed=seed) for seed in range(-DRAWS // 2, DRAWS // 2)))
    assert chi_square(draw(sampler, range(DRAWS), [5] * DRAWS), LOGITS.softmax(0)) < CHI_SQUARE_LIMIT


def test_a_draw_does_not_depend_on_its_neighbours():
    settings = [Sampling(seed=1), Sampling(0), Sampling(2, top_k=3, seed=2), Sampling(1, 0.5, seed=3, logprobs=2)]
    for position in range(50):
        alone = [draw(sampler_with(sampling), [0], [position])[0] for sampling in settings]
        assert draw(sampler_with(*settings), range(4), [position] * 4) == alone


def test_penalties_follow_their_definitions_as_the_output_grows():
    prompt, output = [int(LOGITS.argmax()), 3], [4, 4]
    sampling = Sampling(0, presence_penalty=0.4, frequency_penalty=0.3, repetition_penalty=1.5, logprobs=0)
    sampler = sampler_with(sampling, token_ids=prompt + output, prompt_length=len(prompt))
    for position in range(60):
        scores = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([prompt + output]), LOGITS[None].clone())[0]
        for token_id in set(output):
            scores[token_id] -= 0.4 + 0.3 * output.count(token_id)
        (sampled,) = sampler.sample(LOGITS[None], [0], [position]).read()
        assert sampled.token_ids == [scores.argmax()]
        assert sampled.logprobs[0].chosen == pytest.approx(LOGITS.log_softmax(0)[sampled.token_ids].item(), abs=1e-6)
        output += sampled.token_ids


def test_a_slot_forgets_its_last_requests_penalties():
    top = int(LOGITS.argmax())
    sampler = sampler_with(Sampling(0, repetition_penalty=100), token_ids=[top])
    assert draw(sampler, [0], [1]) != [top]
    sampler.join(Joined(0, Sampling(0), [top], 1))
    assert draw(sampler, [0], [1]) == [top]


@pytest.mark.parametrize(
    "sampling",
    [Sampling(1e-300), Sampling(top_p=0), Sampling(top_p=1e-300), Sampling(top_k=1), Sampling(1e-4, top_k=2**62)],
)
def test_extreme_settings_give_the_top_token(sampling):
    assert set(draw(sampler_with(sampling), [0] * 20, range(20))) == {int(LOGITS.argmax())}


def mask_of(*token_ids):
    return sum(1 << each for each in token_ids).to_bytes(4, "little")


def test_masked_and_biased_draws_follow_the_distribution_of_what_is_left():
    kept, scores = [1, 2, 9, 17, 23], torch.full((VOCAB_SIZE,), -torch.inf)
    scores[kept] = LOGITS[kept]
    scores[9] += 1.5
    sampler = sampler_with(Sampling(seed=1, logit_bias=((9, 1.5), (3, 100))))
    drawn = sampler.sample(LOGITS.repeat(DRAWS, 1), [0] * DRAWS, range(DRAWS), {0: mask_of(*kept)})
    assert chi_square(drawn.read_token_ids(), scores.softmax(0)) < CHI_SQUARE_LIMIT


def test_a_slot_forgets_its_last_requests_bias_and_min_tokens():
    top, second = LOGITS.topk(2).indices.tolist()
    sampler = sampler_with(Sampling(0))
    sampler.join(Joined(0, Sampling(0, min_tokens=2), [0], 1, frozenset({top, 999})))
    assert draw(sampler, [0] * 3, [1, 2, 3]) == [second, second, top]
    sampler.join(Joined(0, Sampling(0, logit_bias=((top, -100),)), [0], 1))
    assert draw(sampler, [0], [1]) == [second]
    sampler.join(Joined(0, Sampling(0), [0], 1))
    assert draw(sampler, [0], [1]) == [top]
