"""How hemibit's modules appear under torch.fx: as one node each, like PyTorch's own."""

from typing import Any, Self

from torch import Tensor, nn
from torch.fx import Proxy


class TracedWhole(nn.Module):
    """A module whose `forward` passes proxies on to `record_call`, since they cannot reach native code."""

    @property
    def traced_module(self) -> Self:
        """The name under which a graph finds this module, when the module is itself what is traced."""
        return self

    def record_call(self, first: Proxy, *others: object) -> Tensor:
        """Adds a call of this module to the graph of its first argument."""
        tracer: Any = first.tracer
        path = tracer.path_of_module(self)
        if path and (self._forward_hooks or self._forward_pre_hooks):
            # The tracer has recorded the hooks on its way here, and they must not run twice.
            result: Tensor = tracer.create_proxy("get_attr", path, (), {}).forward(first, *others)
        else:
            result = tracer.create_proxy("call_module", path or "traced_module", (first, *others), {})
        return result
