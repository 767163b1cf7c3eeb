"""Proposers whose drafts a test decides."""

from collections import Counter


class Scripted:
    name = "scripted"

    def __init__(self, draft_for):
        self._draft_for = draft_for

    def propose(self, asks):
        return [self._draft_for(ask) for ask in asks]


def spoiling(requests, answers, wrong_token=lambda right: (right + 1) % 256):
    """It knows each answer, and is wrong at each position of a draft in turn, and then at none."""
    whole, turns = {each.request_id: each.token_ids + answers[each.request_id] for each in requests}, Counter()

    def draft_for(ask):
        draft = whole[ask.request_id][len(ask.token_ids) :][: ask.count]
        turns[ask.request_id] += 1
        if (position := turns[ask.request_id] % (ask.count + 1)) < len(draft):
            draft[position] = wrong_token(draft[position])
        return draft

    return Scripted(draft_for)
