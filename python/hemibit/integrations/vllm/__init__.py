"""hemibit as a quantization method of vLLM, which finds `register` through an entry point.

`selection` says how a checkpoint stores each layer, `forms` turns those tensors into codes, and `assembly`
builds a rank's weights from them. `census` records the outcome. None of these imports vLLM; `config`,
`layout` and `methods` adapt them to it.
"""

from typing import Any, Final, NoReturn

from hemibit.checkpoint.manifest import METHOD

OLDEST: Final = (0, 26)
NEWEST: Final = (0, 36)


def register() -> None:
    """Every process of vLLM calls this, whichever method it serves."""
    import vllm
    from vllm.model_executor.layers.quantization import register_quantization_config

    if OLDEST <= vllm.__version_tuple__[:2] <= NEWEST:
        from hemibit.integrations.vllm.config import HemibitConfig

        register_quantization_config(METHOD)(HemibitConfig)
    else:
        register_quantization_config(METHOD)(_refusing(vllm.__version__))


def _refusing(version: str) -> type:
    """A method that fails when it is chosen, and does not disturb those who serve another."""
    from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

    def refuse(*_: Any) -> NoReturn:
        oldest, newest = (".".join(map(str, each)) for each in (OLDEST, NEWEST))
        raise ValueError(
            f"hemibit works with vLLM {oldest} to {newest}, and this is {version}; "
            f"run pip install 'vllm=={newest}.*'"
        )

    class Unsupported(QuantizationConfig):
        from_config = from_config_file = get_config_filenames = staticmethod(refuse)

        @classmethod
        def override_quantization_method(cls, _: Any, user_quant: str | None, **__: Any) -> None:
            if user_quant == METHOD:
                refuse()

    return Unsupported
