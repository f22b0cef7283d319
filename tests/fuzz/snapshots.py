"""The state that one call hands to the next, so that another run can start from it too."""

import copy

import torch
from support.footprints import members


class Snapshot:
    def __init__(self, subject: object, optimiser: torch.optim.Optimizer | None) -> None:
        self._layout = _layout(subject)
        self._values = _copies(members(subject))
        self._volatile = set(getattr(subject, "_non_persistent_buffers_set", ()))
        self._buffers = list(getattr(subject, "_buffers", ()))
        self._moments = copy.deepcopy(optimiser.state_dict()["state"]) if optimiser else {}

    def restore(self, subject: object, optimiser: torch.optim.Optimizer | None) -> None:
        """Keeps the tensors if it can, and their version counters, so that no guard notices."""
        if _layout(subject) != self._layout:
            self._rebuild(subject)
        for name, value in members(subject).items():
            if torch.is_tensor(value):
                value.data.copy_(self._values[name])
        if optimiser:
            optimiser.state.clear()
            for index, moments in copy.deepcopy(self._moments).items():
                optimiser.state[optimiser.param_groups[0]["params"][index]] = moments

    def _rebuild(self, subject: torch.nn.Module) -> None:
        """A generated program rebinds only the buffers and attributes of its outermost module."""

        def is_own(name: str) -> bool:
            return "." not in name and name not in subject._parameters

        for name in filter(is_own, members(subject)):
            delattr(subject, name)
        values = _copies(self._values)
        for name in self._buffers:
            subject.register_buffer(name, values.pop(name), name not in self._volatile)
        for name in filter(is_own, values):
            setattr(subject, name, values[name])


def _copies(values: dict[str, object]) -> dict[str, object]:
    """Names that share a tensor share its copy."""
    made = {id(t): t.detach().clone() for t in values.values() if torch.is_tensor(t)}
    return {name: made.get(id(value), value) for name, value in values.items()}


def _layout(subject: object) -> dict[str, object]:
    """All that a copy into each tensor cannot put right."""
    first, found = {}, {"": set(getattr(subject, "_non_persistent_buffers_set", ()))}
    for name, value in sorted(members(subject).items()):
        if torch.is_tensor(value):
            owner = first.setdefault(value.untyped_storage().data_ptr(), name)
            found[name] = owner, value.dtype, value.shape, value.requires_grad
        else:
            found[name] = repr(value)
    return found
