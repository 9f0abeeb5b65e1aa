"""Rewrites that save a transformer passes over its values. Beside 8-bit products, those count."""

from typing import Any

from onnx import ModelProto
from onnxscript import ir, rewriter
from onnxscript.rewriter.pattern import RewriteRule


def with_shortcuts(model: ModelProto) -> ModelProto:
    """A copy that computes the same, but for an error that is far below that of 8 bits."""
    rules = [
        RewriteRule(_attention_by_head, _attention_in_place, _has_known_heads),
        RewriteRule(_layer_then_scale, _scaled_layer, _has_constant_scale),
        RewriteRule(_exact_gelu, _approximate_gelu),
    ]
    rewritten = rewriter.rewrite(ir.from_proto(model), rules)
    return ir.to_proto(rewritten)


def _attention_by_head(op: Any, packed: Any, shape: Any, joined_shape: Any) -> Any:
    """As timm does it: queries, keys and values are copied out of one tensor, head by head."""
    heads = op.Transpose(op.Reshape(packed, shape, _outputs=["split"]), perm=[2, 0, 3, 1, 4])
    each = [op.Squeeze(op.Slice(heads, [i], [i + 1], [0]), [0]) for i in range(3)]
    mixed = op.Attention(*each, _allow_other_inputs=False, _outputs=["mixed"])
    return op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), joined_shape, _outputs=["joined"])


def _has_known_heads(_: Any, packed: Any, split: Any, joined: Any, **__: Any) -> bool:
    if not (packed.shape and split.shape and joined.shape and isinstance(split.shape[3], int)):
        return False
    tokens, width = split.shape[1], split.shape[3] * split.shape[4]
    return (packed.shape[1:], joined.shape[1:]) == ((tokens, 3 * width), (tokens, width))


def _attention_in_place(op: Any, packed: Any, split: Any, mixed: Any, **_: Any) -> Any:
    each, heads = op.Split(packed, axis=2, num_outputs=3, _outputs=3), split.shape[3]
    return op.Attention(*each, q_num_heads=heads, kv_num_heads=heads, **mixed.producer().attributes)


def _layer_then_scale(op: Any, x: Any, weight: Any, bias: Any, scale: Any) -> Any:
    return op.Mul(op.Add(op.MatMul(x, weight), bias), scale, _outputs=["scaled"])


def _has_constant_scale(_: Any, weight: Any, bias: Any, scale: Any, **__: Any) -> bool:
    constants = [each.const_value for each in (weight, bias, scale)]
    return None not in constants and [len(each.shape) for each in constants] == [2, 1, 1]


def _scaled_layer(op: Any, x: Any, weight: Any, bias: Any, scale: Any, scaled: Any) -> Any:
    def times_scale(constant: Any, role: str) -> Any:
        values = constant.const_value.numpy() * scale.const_value.numpy()
        # Layers with equal values share their constants, so only the result's name is unique.
        return op.initializer(ir.tensor(values), name=f"{scaled.name}.{role}")

    return op.Add(op.MatMul(x, times_scale(weight, "weight")), times_scale(bias, "bias"))


def _exact_gelu(op: Any, x: Any) -> Any:
    return op.Gelu(x, approximate="none")


def _approximate_gelu(op: Any, x: Any) -> Any:
    return op.Gelu(x, approximate="tanh")
