"""From logits to tokens: processing, keyed noise, and the two acceptance rules."""
