"""The table of attention's operators, and how their named arguments stand for a `Call`."""

from __future__ import annotations

import re
from typing import Any

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.keys.base import Keys
from vortex_kernels.ops.attention.call.keys.dense import BATCHED, ONE_SEQUENCE
from vortex_kernels.ops.attention.call.keys.gathered import Gathered
from vortex_kernels.ops.attention.call.keys.packed import Packed
from vortex_kernels.ops.attention.call.keys.paged import Latent, Paged
from vortex_kernels.ops.attention.call.options import Request
from vortex_kernels.ops.attention.call.tensors import Tensors

Named = dict[str, Any]

_BAND = "str? causal, float? scale, SymInt? left, SymInt? right, float? softcap"
_UPSTREAM = "Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse"
_DENSE = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? cu_seqlens_q, "
    f"Tensor? cu_seqlens_k, Tensor? k_rope, {_BAND}, str precision, bool static, str? kernel, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_k, bool wait=True, bool? deterministic=None, "
    "float dropout_p=0.0, Tensor? seed=None, Tensor? alibi_slopes=None, bool counted=False"
)
_FLEX = (
    "Tensor q, Tensor k, Tensor v, Tensor[] tensors, str program, int[] block_size, float? scale, "
    "str precision, str? kernel"
)
_SPARSE = (
    "Tensor q, Tensor k_cache, Tensor indices, Tensor? counts, Tensor? sinks, Tensor? extra_cache, "
    "Tensor? extra_indices, float scale, SymInt value_dim, bool statistics"
)
# Exported programs hold the schemas, so only append to one, and give what is new a default.
SCHEMAS = {
    "attention": f"({_DENSE}) -> (Tensor, Tensor)",
    "attention_backward": f"({_UPSTREAM}, bool[] wanted, {_DENSE}) -> Tensor[]",
    "flex_attention": f"({_FLEX}) -> (Tensor, Tensor)",
    "flex_attention_backward": f"({_UPSTREAM}, int[] learned, {_FLEX}) -> Tensor[]",
    "sparse_attention": f"({_SPARSE}) -> (Tensor, Tensor)",
    "sparse_attention_backward": f"({_UPSTREAM}, bool[] wanted, {_SPARSE}) -> Tensor[]",
    "paged_attention": (
        "(Tensor k_cache, Tensor? v_cache, Tensor? k_scales, Tensor? v_scales, Tensor? sinks, "
        "Tensor? page_table, Tensor key_lengths, Tensor? cu_seqlens_q, Tensor q, "
        "SymInt? max_seqlen_q, float? k_scale, float? v_scale, SymInt? value_dim, "
        f"{_BAND}, str? kernel, Tensor? alibi_slopes, bool by_row=False, "
        "Tensor? new_mask=None, bool batch_invariant=False, bool wait=True) -> (Tensor, Tensor)"
    ),
    "append_to_cache": (
        "(Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor? k_scales, Tensor? v_scales, "
        "Tensor? page_table, Tensor key_lengths, Tensor? cu_seqlens, Tensor k, Tensor? v, "
        "float? k_scale, float? v_scale, bool zero_pads=True, bool wait=True) -> ()"
    ),
    "write_to_cache": (
        "(Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor? k_scales, Tensor? v_scales, "
        "Tensor slots, Tensor k, Tensor? v, float? k_scale, float? v_scale, bool wait=True) -> ()"
    ),
}
# The fields of `Tensors` and `Request` that arguments stand for, where their names differ.
_FIELDS = {"cu_seqlens_q": "query_starts", "cu_seqlens_k": "key_starts", "tensors": "variant"}
_CACHE_FIELDS = {"k_cache": "k", "v_cache": "v", "cu_seqlens": "query_starts", "slots": "indices"}
_WRITE_FIELDS = {"k": "new_k", "v": "new_v"}
# An operator always returns the LSE, and sets the rest itself.
_NOT_CARRIED = ("window", "return_lse", "host_bound", "in_operator")


def _fields_of(schema: str) -> tuple[str, ...]:
    renamed = _FIELDS | _CACHE_FIELDS | (_WRITE_FIELDS if "k_cache" in schema else {})
    return tuple(
        renamed.get(name, name) for name in re.findall(r" (\w+)[=,)]", schema.split("->")[0])
    )


FIELDS = {name: _fields_of(schema) for name, schema in SCHEMAS.items()}


def arguments_of(operator: str, call: Call, others: Named) -> list[Any]:
    """Returns an operator's arguments for a call. `others` are those that it has no field for."""
    tensors, request, keys = call
    named = request._asdict() | tensors._asdict()  # `variant` is the tensors', not the request's.
    for field, default in (Request._field_defaults | Tensors._field_defaults).items():
        left_out = field not in FIELDS[operator] and field not in _NOT_CARRIED
        if (
            left_out
            and named[field] is not default
            and (default is None or named[field] != default)
        ):
            raise UnsupportedInput(f"{field} cannot be traced in {operator}")
    named["left"], named["right"] = request.window or (None, None)
    if isinstance(request.causal, bool):
        named["causal"] = "bottom_right" if request.causal else None
    named |= others | {"variant": list(tensors.variant or ())}
    return [named[x] if x in named else getattr(keys, x, None) for x in FIELDS[operator]]


def call_of(named: Named) -> Call:
    """Returns the call that an operator's arguments stand for, without its `Variant`."""
    tensors = Tensors._make(map(named.get, Tensors._fields))
    options = {field: named[field] for field in Request._fields[:-1] if field in named}
    options |= {"causal": named.get("causal") or False, "return_lse": True, "in_operator": True}
    request = Request(window=(named.get("left"), named.get("right")), **options)
    if bool(request.dropout_p) != (tensors.seed is not None):
        raise UnsupportedInput("accepted: a seed where dropout_p is above 0, and only there")
    if tensors.variant is not None:
        tensors = tensors._replace(variant=tuple(tensors.variant) or None)
    return Call(tensors, request, _keys_of(tensors, named))


def _keys_of(tensors: Tensors, named: Named) -> Keys:
    if "statistics" in named:
        return Gathered(named["value_dim"], named["statistics"])
    if tensors.key_lengths is not None or tensors.indices is not None:
        numbers = map(named.get, ("max_seqlen_q", "k_scale", "v_scale", "value_dim"))
        kind: Any = Latent if tensors.v is None else Paged
        return kind(*numbers, named.get("by_row", False))
    if tensors.query_starts is not None or tensors.key_starts is not None:
        return Packed(named["max_seqlen_q"], named["max_seqlen_k"])
    return BATCHED if tensors.k_rope is None else ONE_SEQUENCE
