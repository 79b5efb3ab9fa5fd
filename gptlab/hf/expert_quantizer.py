"""transformers' 4-bit loading, extended to experts. Each stack is quantized as soon as it has been read.

Importing this module imports transformers.
"""

from typing import Any

from torch import Tensor, nn
from transformers.quantizers import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.utils.quantization_config import QuantizationMethod

from gptlab.hf.experts import STACKS, is_groupable
from gptlab.hf.quantized_stack import QuantizedStack, replace_stack

QUANT_METHOD = "gptlab_nf4"  # as the `quant_method` of a `BitsAndBytesConfig`, it selects this quantizer


@register_quantizer(QUANT_METHOD)
class _ExpertQuantizer(Bnb4BitHfQuantizer):
    def __init__(self, quantization_config: Any, **named: Any) -> None:
        quantization_config.quant_method = QuantizationMethod.BITS_AND_BYTES  # what all other code is to see
        super().__init__(quantization_config, **named)
        self._stack_names: set[str] = set()
        self._quantized: dict[str, QuantizedStack] = {}

    def _process_model_before_weight_loading(self, model: Any, *arguments: Any, **named: Any) -> None:
        super()._process_model_before_weight_loading(model, *arguments, **named)
        paths = [path for path, module in model.named_modules() if is_groupable(module)]
        self._stack_names = {f"{path}.{name}" for path in paths for name in STACKS}

    def param_needs_quantization(self, model: Any, param_name: str, **named: Any) -> bool:
        return param_name in self._stack_names or super().param_needs_quantization(model, param_name, **named)

    def get_quantize_ops(self) -> Any:
        """An object with `convert`."""
        return self

    def convert(self, tensors: dict[str, Any], **named: Any) -> dict[str, Tensor]:
        others = {name: value for name, value in tensors.items() if name not in self._stack_names}
        converted = super().get_quantize_ops().convert(others, **named) if others else {}
        for name in tensors.keys() & self._stack_names:
            stack = tensors[name][0] if isinstance(tensors[name], list) else tensors[name]
            if stack.shape != (expected := named["model"].get_parameter(name).shape):
                raise ValueError(f"{name} has the shape {list(stack.shape)}, and not {list(expected)}")
            self._quantized[name] = QuantizedStack(stack)
            converted[name] = self._quantized[name].codes  # until loading ends, it must be a parameter
        return converted

    def _process_model_after_weight_loading(self, model: Any, **named: Any) -> nn.Module:
        while self._quantized:
            full_name, stack = self._quantized.popitem()
            path, _, name = full_name.rpartition(".")
            replace_stack(model.get_submodule(path), name, stack)
        return super()._process_model_after_weight_loading(model, **named)
