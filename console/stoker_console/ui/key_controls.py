"""Creates and revokes API keys from the console."""

from collections.abc import Awaitable, Callable

from stoker_console.ui.asking import Asking, in_a_worker
from stoker_console.ui.forms import Field, Form
from stoker_console.ui.screens.form import FormDialog
from stoker_console.ui.screens.preview import PreviewDialog
from stoker_console.ui.screens.secret import SecretDialog
from stoker_core.errors import StokerError
from stoker_fleet.api_keys import MAX_LIMIT, ApiKey, KeyList, KeyTerms, checked_name, checked_tenant
from stoker_fleet.preview import Preview
from stoker_fleet.previews.keys import lag_words, preview_creation, preview_revocation


class KeyControls(Asking):
    @in_a_worker
    async def create_key(self, then: Callable[[ApiKey], None]) -> None:
        terms = await self.app.push_screen_wait(FormDialog(_key_form()))
        if not terms or not await self._agrees_to("Create key", lambda keys: preview_creation(keys, terms)):
            return
        try:
            secret, change = await self._source.accounts.create_key(terms)
        except StokerError as error:
            self.tell(f"Cannot create the key: {error}", "error")
            return
        assert change.key
        then(change.key)
        self.app.push_screen(SecretDialog(secret, change))

    @in_a_worker
    async def revoke_key(self, key: ApiKey, then: Callable[[ApiKey], None]) -> None:
        if not await self._agrees_to("Revoke key", lambda keys: preview_revocation(keys, key)):
            return
        try:
            lag = lag_words(await self._source.accounts.revoke_key(key.id))
        except StokerError as error:
            self.tell(f"Cannot revoke {key.id}: {error}", "error")
            return
        self.tell(f"Revoked {key.id}{f'; this is {lag}' if lag else ''}", "warning" if lag else "information")
        then(key)

    def _agrees_to(self, title: str, preview: Callable[[KeyList], Preview]) -> Awaitable[bool]:
        async def ask() -> Preview:
            return self._worded(preview(await self._source.accounts.keys()))

        return self.app.push_screen_wait(PreviewDialog(title, f"Yes, {title.lower()}", ask))


def _key_form() -> Form[KeyTerms]:
    tenant = Field("Tenant", "such as research; tenants share no cache")
    name = Field("Name", "none; or what the key is for")
    requests = Field("Requests/min", "no limit; or so many at each gateway")
    tokens = Field("Tokens/min", "no limit; input and output together")

    def terms() -> KeyTerms:
        labels = tenant.read(checked_tenant), name.read(checked_name)
        return KeyTerms(*labels, requests.read_if_given(_parse_limit), tokens.read_if_given(_parse_limit))

    return Form("Create key", "A new API key", [tenant, name, requests, tokens], terms)


def _parse_limit(typed: str) -> int:
    if not (typed.isdecimal() and len(typed) < len(str(MAX_LIMIT)) and int(typed)):
        raise ValueError("give a whole number above 0, in at most 12 digits and with no separators")
    return int(typed)
