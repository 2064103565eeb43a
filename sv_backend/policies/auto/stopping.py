"""Ends a draft once its next token is not worth a pass."""

from dataclasses import replace

import numpy as np

from sv_backend.policies.cost.model import Costs, Work


def worth_extending(
    survival: np.ndarray,
    extensible: np.ndarray,
    chances: np.ndarray,
    costs: Costs,
    load: Work,
    rate: float,
) -> np.ndarray:
    """Which of the `extensible` requests [B] should draft one more token.

    `survival` [B, drafted] is 0 past a draft's end, and `chances` a sample of what the next token's
    may be. Time is priced in tokens, at `rate` per second.
    """
    ranked, count = -np.sort(-survival[survival > 0]), int(extensible.sum())
    prices = rate * np.diff(costs.step_seconds(load, len(ranked) + count))
    taken = int((ranked > prices[: len(ranked)]).sum())
    row = prices[taken : taken + count].mean()
    # The token is verified only if it then looks worth its row.
    gains = np.maximum(survival[:, -1:] * chances - row, 0).mean(1) * extensible

    def price(requests: int) -> float:
        return rate * costs.helper_seconds(replace(load, drafting=(requests,)))

    chosen: np.ndarray = gains > (price(count) - price(1)) / max(count - 1, 1)
    return chosen & (gains[chosen].sum() > price(int(chosen.sum())))
