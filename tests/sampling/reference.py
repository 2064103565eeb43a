"""The distribution of one token, written plainly and apart from the code under test."""

from itertools import product

import numpy as np


def distribution(logits, prompt, output, params):
    logits = np.array(logits, float)
    for token in set(prompt + output):
        penalty = params.repetition_penalty
        logits[token] *= 1 / penalty if logits[token] > 0 else penalty
    for token in set(output):
        logits[token] -= params.presence_penalty + params.frequency_penalty * output.count(token)
    if len(output) < params.min_tokens:
        logits[list(params.stop_token_ids)] = -np.inf
    p = np.exp((logits - logits.max()) / (params.temperature or 1))
    if params.temperature:
        p[p < params.min_p] = 0
        order = np.argsort(-p)
        if params.top_k > 0:
            p[order[params.top_k :]] = 0
        if params.top_p < 1:
            before = np.cumsum(p[order]) - p[order]
            p[order[before >= params.top_p * p.sum()]] = 0
    return p / p.sum()


def law(table, prompt, params, length, start=()):
    """The probability of each way to continue `start` to `length` tokens, for a toy target."""
    result = {}
    for rest in product(range(table.shape[-1]), repeat=length - len(start)):
        output, chance = list(start), 1.0
        for token in rest:
            before, last = (prompt + output)[-2:]
            chance *= distribution(table[before, last], prompt, output, params)[token]
            output.append(token)
        result[tuple(output)] = chance
    return result
