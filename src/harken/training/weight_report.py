"""Says where a model's weights came from, and which of them will train."""

from collections import Counter

from torch import nn

from harken.errors import HarkenError
from harken.nn.weights import is_adapter, origin


def is_all_loaded(model: nn.Module) -> bool:
    """Whether the model can be expected to write text before any training. New adapters change nothing."""
    return all(origin(weight) != "new" or is_adapter(name) for name, weight in model.named_parameters())


def require_no_frozen_noise(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if origin(weight) == "new" and not weight.requires_grad and not is_adapter(name):
            raise HarkenError(
                f"{name} would start at random and never train. Name a trained encoder with encoder=NAME, "
                "or set encoder.frozen=false."
            )


def describe_weights(model: nn.Module) -> list[str]:
    """A line for each part and state. There are none for a model that is all new and all trained."""
    counts: Counter[tuple[str, str]] = Counter()
    for name, weight in model.named_parameters():
        part = name.partition(".")[0] + (" LoRA" if is_adapter(name) else "")
        source = "new" if origin(weight) == "new" else "loaded"
        counts[part, f"{source}, {'trained' if weight.requires_grad else 'frozen'}"] += weight.numel()
    if {state for _, state in counts} == {"new, trained"}:
        return []
    return [f"  {part:<14}{count:>15,}  {state}" for (part, state), count in sorted(counts.items())]
