"""Changes to saved checkpoints."""

import json

from safetensors.torch import load_file, save_file


def edit_json(path, **changes):
    """A value of `...` removes its key."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def edit_weights(folder, changes):
    """A value of None removes its weight."""
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    weights = {name: w for name, w in (weights | changes).items() if w is not None}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
