"""Changing the methods of one model.

Module hooks would not do, since PEFT calls `forward` directly, nor would an attribute of the instance, which
`DataParallel`'s replicas share. So the model gets a subclass of its own class, as under torch's parametrizations.
"""

from collections.abc import Callable
from typing import Any


def subclass_with(base: Any, methods: dict[str, Any], new: Callable[[type], object]) -> type:
    """It keeps the base's names, which `save_pretrained` and `Trainer` read. `new(base)` makes a bare instance."""

    def reduce_ex(self: Any, protocol: int) -> tuple[Any, ...]:
        """pickle finds a class by its name, which is the base's."""
        return new, (base,), self.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, (base,), names | methods | {"__reduce_ex__": reduce_ex, "unpatched_class": base})


def unpatched_class(model: object) -> Any:
    return vars(type(model)).get("unpatched_class", type(model))
