"""Which of a draft's tokens are kept.

The target draws a token at every position, with the noise that the seed and the position give it anyway. So each kept
token is the one that a step of its own would have drawn, and no draft can change the distribution.
"""

from collections.abc import Sequence

from stoker_core.scheduling.plan import Sampled, Work


def keep_agreed(work: Work, draws: Sequence[Sampled]) -> Sampled:
    """
    token_ids  |last| g1 | g2 | g3 |
    draws      | d1 | d2 | d3 | d4 |    d1 is kept; d2 if d1 == g1; and so on
    """
    kept = 1
    for guess, drawn in zip(work.draft, draws, strict=False):
        if drawn.token_ids != [guess]:
            break
        kept += 1
    logprobs = [each for drawn in draws[:kept] for each in drawn.logprobs or ()]
    return Sampled([drawn.token_ids[0] for drawn in draws[:kept]], logprobs or None)
