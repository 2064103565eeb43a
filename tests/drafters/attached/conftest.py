from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.drafters.attached.heads import IDS, LAYERS, Exit, Head
from tests.toys import save_model, stock_model


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A target with enough layers for a head."""
    name = save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)
    return SimpleNamespace(name=name, model=stock_model(name))


def fit(parameters, loss, steps):
    optimizer = torch.optim.Adam([p.requires_grad_() for p in parameters], 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    for parameter in parameters:
        parameter.requires_grad_(False)


@pytest.fixture(scope="session")
def trained(deep, tmp_path_factory):
    """A target that counts through 12 tokens, mostly by ones and else by twos. It is trained with
    a loss at its second layer too, as LayerSkip is, and a head is then trained on its features."""
    torch.manual_seed(0)
    folder, model, letters = tmp_path_factory.mktemp("trained"), stock_model(deep.name), IDS[1:13]

    def texts(count):
        strides = 1 + (torch.rand(count, 16) < 0.2)
        return letters[(torch.randint(12, (count, 1)) + strides.cumsum(1)) % 12]

    def loss(logits, tokens):
        return cross_entropy(logits.flatten(0, 1), tokens.flatten())

    def both_exits():
        tokens = texts(16)
        output = model(tokens[:, :-1], output_hidden_states=True)
        early = model.lm_head(model.model.norm(output.hidden_states[2]))
        return loss(output.logits, tokens[:, 1:]) + loss(early, tokens[:, 1:])

    fit(list(model.parameters()), both_exits, 40)
    name = save_model(folder / "target", num_hidden_layers=LAYERS)
    model.save_pretrained(name)

    head, tokens = Head(model), texts(32)
    taps = head.tapped(tokens[:, :-2])

    def two_steps():
        logits, made = head(head.fuse(taps), tokens[:, 1:-1])
        further, _ = head(made[:, :-1], tokens[:, 2:-1])
        return loss(logits, tokens[:, 2:]) + loss(further, tokens[:, 3:])

    fit(list(head.weights.values()), two_steps, 30)
    oracles = {head.save(folder / "head"): head, "layers:2": Exit(model, 2)}
    drafts = dict(zip(("head", "exit"), oracles.items(), strict=True))
    return SimpleNamespace(name=name, model=model, drafts=drafts, letters=letters.tolist())
