"""What a change to the API keys would do, and what it did."""

import shlex

from stoker_fleet.api_keys import ApiKey, KeyChange, KeyList, KeyTerms, key_words, limit_words
from stoker_fleet.preview import Preview


def preview_creation(keys: KeyList, terms: KeyTerms) -> Preview:
    siblings = sum(key.terms.tenant == terms.tenant for key in keys.keys)
    effects = [
        "It shares its cache and its batches with that tenant's other keys."
        if siblings
        else "The tenant is new: it shares no cache and no batch with any other.",
        "Its secret is shown once, and only a hash of it is kept.",
    ]
    options = {"--name": terms.name, "--rpm": terms.requests_per_minute, "--tpm": terms.tokens_per_minute}
    words = [f"{flag}={value}" for flag, value in options.items() if value]
    return Preview(
        f"Create a key for tenant {terms.tenant}, with {limit_words(terms)}",
        effects,
        None if keys.required else "From now on, every gateway refuses requests that have no valid key.",
        shlex.join(["stoker", "keys", "create", terms.tenant, *words]),
    )


def preview_revocation(keys: KeyList, key: ApiKey) -> Preview:
    is_last = [each.id for each in keys.keys if not each.revoked_at] == [key.id]
    return Preview(
        f"Revoke key {key_words(key)}",
        ["New requests with it get a 401. Streams under way and batches already queued run on.", "Its usage is kept."],
        "It is the last key in force, and gateways will go on requiring one." if is_last else None,
        f"stoker keys revoke {key.id}",
    )


def preview_opening() -> Preview:
    return Preview(
        "Stop requiring API keys",
        ["A gateway with `api_keys_file` or `require_key`, as each one beyond loopback has, still requires a key."],
        "Any other gateway will serve whoever can reach it.",
        "stoker keys open",
    )


def lag_words(change: KeyChange) -> str | None:
    if not change.behind:
        return None
    return f"not yet known to the gateway on {', '.join(change.behind)}, which will learn it on reaching the lead"
