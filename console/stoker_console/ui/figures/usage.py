"""Usage, with a row for each key, tenant or model."""

from dataclasses import dataclass, field

from stoker_fleet.api_keys import ApiKey, KeyList
from stoker_fleet.usage_report import Grouping, UsageReport, UsageRow

Identity = tuple[str | None, str | None, str | None]


@dataclass
class Account:
    total: UsageRow
    parts: list[UsageRow] = field(default_factory=list)  # by key and model
    key: ApiKey | None = None

    @property
    def identity(self) -> Identity:
        return self.total.tenant, self.total.key, self.total.model

    @property
    def words(self) -> str:
        revoked = "revoked" if self.key and self.key.revoked_at else None
        return " ".join(filter(None, (*self.identity, self.total.key_name, revoked)))


def accounts_of(report: UsageReport, keys: KeyList, by: Grouping) -> list[Account]:
    """The dearest first. A key in force has a row even if it has used nothing."""
    accounts: dict[Identity, Account] = {}

    def account(tenant: str | None, key: str | None, model: str | None) -> Account:
        labels = UsageRow(model=model) if by is Grouping.MODEL else UsageRow(tenant=tenant)
        labels.key = key if by is Grouping.KEY else None
        fresh = Account(labels)
        return accounts.setdefault(fresh.identity, fresh)

    for row in report.rows:
        found = account(row.tenant, row.key, row.model)
        found.total.add(row)
        found.parts.append(row)
    for key in keys.keys if by is Grouping.KEY else ():
        if not key.revoked_at or (key.terms.tenant, key.id, None) in accounts:
            found = account(key.terms.tenant, key.id, None)
            found.key, found.total.key_name = key, key.terms.name
    return sorted(accounts.values(), key=lambda each: (-(each.total.cost or 0), -each.total.tokens))
