"""Each request's distinct tokens and how often it has output them, for the penalties."""

import numpy as np


class TokenCounts:
    """A slot's distinct tokens fill its row from the left. Each token is counted once, when the
    row is next read, so a step's work does not depend on the length of the context."""

    def __init__(self, slots: int, max_len: int) -> None:
        self._ids = np.zeros((slots, max_len), np.int32)
        self._counts = np.zeros((slots, max_len), np.int32)
        self._columns: dict[int, dict[int, int]] = {}  # by slot, then by token id
        self._counted = np.zeros(slots, np.int64)  # positions

    def start(self, slot: int, prompt: list[int], with_prompt: bool) -> None:
        """Only the repetition penalty reads the prompt. Its tokens get a count of 0."""
        distinct = list(dict.fromkeys(prompt if with_prompt else prompt[:1]))
        self._columns[slot] = {token: column for column, token in enumerate(distinct)}
        self._ids[slot, : len(distinct)], self._counts[slot, : len(distinct)] = distinct, 0
        self._counted[slot] = len(prompt)

    def read(
        self, slots: np.ndarray, tokens: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Ids and counts [len(slots), N], of `tokens[slot, :lengths[slot]]`. A shorter row is
        padded with its first id, and a count of 0."""
        sizes = []
        for slot in slots.tolist():
            columns, ids, counts = self._columns[slot], self._ids[slot], self._counts[slot]
            for token in tokens[slot, self._counted[slot] : lengths[slot]].tolist():
                if token not in columns:
                    columns[token] = column = len(columns)
                    ids[column], counts[column] = token, 0
                counts[columns[token]] += 1
            self._counted[slot] = lengths[slot]
            sizes.append(len(columns))
        used = np.arange(width := max(sizes)) < np.array(sizes)[:, None]
        padded = np.where(used, self._ids[slots, :width], self._ids[slots, :1])
        return padded, self._counts[slots, :width] * used
