"""The fleet file's prices, applied to counts."""

from typing import NamedTuple

from stoker_fleet.config import FleetConfig
from stoker_fleet.usage_report import MILLION, UsageRow

NO_PRICE = -1.0  # a price is part of a row's key in the store, where it cannot be NULL


class TokenPrices(NamedTuple):
    """For a million."""

    input: float = NO_PRICE
    cached: float = NO_PRICE
    output: float = NO_PRICE


class Prices:
    def __init__(self, fleet: FleetConfig) -> None:
        self.gpu_hour = fleet.gpu_hour_price
        self._by_model = {
            model.name: TokenPrices(
                price.input, price.input if price.cached_input is None else price.cached_input, price.output
            )
            for model in fleet.models
            if (price := model.price)
        }

    def of(self, model: str) -> TokenPrices:
        return self._by_model.get(model, TokenPrices())

    def charge(self, row: UsageRow, model: str, then: TokenPrices) -> None:
        """What was used before its model had a price takes the present one."""
        prices = self.of(model) if then.input == NO_PRICE else then
        if prices.input == NO_PRICE:
            row.unpriced_tokens = row.tokens
            return
        computed = max(0, row.input_tokens - row.cached_tokens)
        cost = computed * prices.input + row.cached_tokens * prices.cached + row.output_tokens * prices.output
        row.cost, row.saved = cost / MILLION, row.cached_tokens * (prices.input - prices.cached) / MILLION

    def of_gpu_hours(self, hours: float, price_then: float) -> float | None:
        price = self.gpu_hour if price_then == NO_PRICE else price_then
        return None if price is None else hours * price
