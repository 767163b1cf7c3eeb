"""Checks tensors and hands their addresses to the C kernels."""

import ctypes
import struct
import weakref

import torch
from torch import Tensor

from stoker_kernels.cpu.arguments import (
    DTYPE_CODES,
    MAX_EXPERTS,
    MAX_HEAD_DIM,
    activation_strides,
    attention_cache_fields,
    cache_fields,
    is_parameter_vector,
    is_vector_of,
    latent_cache_fields,
    matrix_fields,
    stacked_fields,
)
from stoker_kernels.cpu.calls import Caller
from stoker_kernels.interface import AttentionBatch, Choices, Draws, Experts, LayerCache, Matrix, Partial, Routing

# The layout of each operation's `struct *_args`.
_pack_linear = struct.Struct("P 2P8q 3P4q").pack
_pack_norm = struct.Struct("5P7qd").pack
_pack_swiglu = struct.Struct("3P3q").pack
_pack_rope = struct.Struct("P 2P7q P2q P2q P2q 3P3q").pack
_pack_latent_rope = struct.Struct("P P2q P2q P2q 4P6q 5q").pack
_pack_attention = struct.Struct("P P4q P4q 4q 8P8qd").pack
_pack_route = struct.Struct("5P7qd").pack
_pack_mix = struct.Struct("P 2P10q 2P10q 5P7q").pack
_pack_sample = struct.Struct("7P3q").pack


class CpuKernels:
    """Implements `Kernels` for float32 activations. One thread at a time may call an instance.

    Whatever the C code was not written for (another dtype or layout, shapes that disagree) goes to the reference,
    which computes it or raises. Indices that would leave the cache raise IndexError.
    """

    def __init__(self, library: ctypes.CDLL, threads: int, *, may_round: bool = False) -> None:
        """With `may_round`, products of several tokens with bfloat16 weights may take their inputs as bfloat16."""
        if threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        library.stoker_instruction_set.restype = ctypes.c_char_p
        library.stoker_pool_create.restype = ctypes.c_void_p
        self._name = f"cpu-{library.stoker_instruction_set().decode()}{'-bf16' if may_round else ''}"
        self._may_round = may_round
        self._pool: int = library.stoker_pool_create(ctypes.c_int64(threads))
        if not self._pool:
            raise OSError(f"the system would not start {threads} threads")
        # Not at exit, when a daemon thread may still be inside a kernel.
        weakref.finalize(self, library.stoker_pool_destroy, ctypes.c_void_p(self._pool)).atexit = False
        self.library = library
        self.caller = Caller()  # another stands in while a step is recorded

    @property
    def name(self) -> str:
        return self._name

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        (tokens, depth), (features, _) = x.shape, weight.shape
        strides, fields = activation_strides(x, 2), matrix_fields(weight, depth)
        if not (strides and fields and (bias is None or is_parameter_vector(bias, features))):
            return self.caller.fall_back().linear(x, weight, bias)
        out = x.new_empty(tokens, features)
        bias_address, bias_dtype = (0, 0) if bias is None else (bias.data_ptr(), DTYPE_CODES[bias.dtype])
        arguments = _pack_linear(
            self._pool, *fields, x.data_ptr(), bias_address, out.data_ptr(),
            tokens, strides[0], bias_dtype, self._may_round,
        )  # fmt: skip
        self.caller.call(self.library.stoker_linear, arguments)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        shape = x.shape
        strides = activation_strides(x, 3 if len(shape) == 3 else 2)
        if not (strides and is_parameter_vector(weight, shape[-1])):
            return self.caller.fall_back().rms_norm(x, weight, eps)
        out = x.new_empty(*shape)
        arguments = _pack_norm(
            self._pool, x.data_ptr(), 0, weight.data_ptr(), out.data_ptr(),
            shape[0], shape[1] if len(shape) == 3 else 1, shape[-1],
            strides[0], strides[1], 0, DTYPE_CODES[weight.dtype], eps,
        )  # fmt: skip
        self.caller.call(self.library.stoker_rms_norm, arguments)
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        shape, strides, residual_strides = x.shape, activation_strides(x, 2), activation_strides(residual, 2)
        if not (strides and residual_strides and residual.shape == shape and is_parameter_vector(weight, shape[1])):
            return self.caller.fall_back().add_rms_norm(x, residual, weight, eps)
        tokens, width = shape
        out = x.new_empty(tokens, width)
        arguments = _pack_norm(
            self._pool, x.data_ptr(), residual.data_ptr(), weight.data_ptr(), out.data_ptr(),
            tokens, 1, width, strides[0], 0, residual_strides[0], DTYPE_CODES[weight.dtype], eps,
        )  # fmt: skip
        self.caller.call(self.library.stoker_rms_norm, arguments)
        return out

    def swiglu(self, gate_up: Tensor) -> Tensor:
        shape, strides = gate_up.shape, activation_strides(gate_up, 2)
        if not strides or shape[1] % 2:
            return self.caller.fall_back().swiglu(gate_up)
        tokens, width = shape[0], shape[1] // 2
        out = gate_up.new_empty(tokens, width)
        arguments = _pack_swiglu(self._pool, gate_up.data_ptr(), out.data_ptr(), tokens, width, strides[0])
        self.caller.call(self.library.stoker_swiglu, arguments)
        return out

    def rope_and_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, slots: Tensor, cache: LayerCache
    ) -> Tensor:
        tokens, heads, head_dim = query.shape
        fields, cos_sin_strides = cache_fields(cache, head_dim), activation_strides(cos_sin, 2)
        query_strides = activation_strides(query, 3)
        key_strides, value_strides = activation_strides(key, 3), activation_strides(value, 3)
        if not (
            (fields and cos_sin_strides and query_strides and key_strides and value_strides)
            and key.shape == value.shape == (tokens, cache.keys.shape[1], head_dim)
            and cos_sin.shape == (tokens, head_dim)
            and head_dim % 2 == 0
            and is_vector_of(slots, torch.int64, tokens)
        ):
            return self.caller.fall_back().rope_and_cache(query, key, value, cos_sin, slots, cache)
        out = query.new_empty(tokens, heads, head_dim)
        arguments = _pack_rope(
            self._pool, *fields,
            query.data_ptr(), query_strides[0], query_strides[1],
            key.data_ptr(), key_strides[0], key_strides[1],
            value.data_ptr(), value_strides[0], value_strides[1],
            cos_sin.data_ptr(), slots.data_ptr(), out.data_ptr(), tokens, heads, cos_sin_strides[0],
        )  # fmt: skip
        self.caller.call(self.library.stoker_rope_and_cache, arguments)
        return out

    def paged_attention(self, query: Tensor, cache: LayerCache, batch: AttentionBatch, scale: float) -> Tensor:
        out = query.new_empty(*query.shape[:2], cache.values.shape[3])
        if self._attend(query, cache, batch, scale, out):
            return out
        return self.caller.fall_back().paged_attention(query, cache, batch, scale)

    def rope_and_cache_latent(
        self, query: Tensor, latent: Tensor, key: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, adjacent: bool
    ) -> Tensor:
        (tokens, heads, rope_size), latent_size = query.shape, latent.shape[1]
        fields, strides = latent_cache_fields(cache, latent_size + rope_size), activation_strides(query, 3)
        if not (
            (fields and strides and all(activation_strides(each, 2) for each in (latent, key, cos_sin)))
            and (key.shape == cos_sin.shape == (len(latent), rope_size) and len(latent) == tokens)
            and (rope_size % 2 == 0 and rope_size <= MAX_HEAD_DIM and is_vector_of(slots, torch.int64, tokens))
        ):
            return self.caller.fall_back().rope_and_cache_latent(query, latent, key, cos_sin, slots, cache, adjacent)
        out = query.new_empty(tokens, heads, rope_size)
        arguments = _pack_latent_rope(
            self._pool, query.data_ptr(), *strides[:2], latent.data_ptr(), latent.stride(0), 0,
            key.data_ptr(), key.stride(0), 0, cos_sin.data_ptr(), slots.data_ptr(), cache.data_ptr(), out.data_ptr(),
            tokens, heads, latent_size, rope_size, adjacent, cos_sin.stride(0), *fields,
        )  # fmt: skip
        self.caller.call(self.library.stoker_rope_and_cache_latent, arguments)
        return out

    def latent_attention(
        self, query: Tensor, cache: Tensor, batch: AttentionBatch, visible: Tensor, latent_size: int, scale: float
    ) -> Partial:
        out = Partial(query.new_empty(*query.shape[:2], latent_size), query.new_empty(query.shape[:2]))
        layer = LayerCache(cache[:, None], cache[:, None, :, :latent_size])
        if latent_size <= cache.shape[2] and self._attend(query, layer, batch, scale, *out, visible):
            return out
        return self.caller.fall_back().latent_attention(query, cache, batch, visible, latent_size, scale)

    def expanded_attention(self, query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float) -> Partial:
        out = Partial(query.new_empty(*query.shape[:2], values.shape[2]), query.new_empty(query.shape[:2]))
        indices = torch.tensor([0, len(query), len(keys), 0], dtype=torch.int32)
        batch = AttentionBatch(indices[:2], indices[2:3], indices[None, 3:], len(query), len(keys))
        one_block = LayerCache(keys.transpose(0, 1)[None], values.transpose(0, 1)[None])
        if self._attend(query, one_block, batch, scale, *out, visible):
            return out
        return self.caller.fall_back().expanded_attention(query, keys, values, visible, scale)

    def route(self, x: Tensor, router: Tensor, bias: Tensor | None, routing: Routing) -> Choices:
        tokens, experts = x.shape[0], router.shape[0]
        if not (
            (activation_strides(x, 2) and routing.top_k <= experts <= MAX_EXPERTS and experts % routing.groups == 0)
            and (bias is None or is_vector_of(bias, torch.float32, experts))
        ):
            return self.caller.fall_back().route(x, router, bias, routing)
        logits = self.linear(x, router)
        out = Choices(x.new_empty(tokens, routing.top_k, dtype=torch.int32), x.new_empty(tokens, routing.top_k))
        arguments = _pack_route(
            self._pool, logits.data_ptr(), 0 if bias is None else bias.data_ptr(),
            out.experts.data_ptr(), out.weights.data_ptr(), tokens, experts,
            routing.top_k, routing.sigmoid, routing.normalised, routing.groups, routing.top_groups, routing.scale,
        )  # fmt: skip
        self.caller.call(self.library.stoker_route, arguments)
        return out

    def mix_experts(self, x: Tensor, experts: Experts, choices: Choices) -> Tensor:
        (tokens, hidden), (count, _, width), top_k = x.shape, experts.down.shape, choices.experts.shape[1]
        chosen, weights, strides = choices.experts.flatten(), choices.weights.flatten(), activation_strides(x, 2)
        gate_up = stacked_fields(experts.gate_up, (count, 2 * width, hidden))
        down = stacked_fields(experts.down, (count, hidden, width))
        if not (
            (strides and gate_up and down)
            and is_vector_of(chosen, torch.int32, tokens * top_k)
            and is_vector_of(weights, torch.float32, tokens * top_k)
        ):
            return self.caller.fall_back().mix_experts(x, experts, choices)
        out, work = x.new_zeros(tokens, hidden), x.new_empty(tokens * (hidden + 3 * width))
        arguments = _pack_mix(
            self._pool, *gate_up, *down, x.data_ptr(), chosen.data_ptr(), weights.data_ptr(), out.data_ptr(),
            work.data_ptr(), tokens, strides[0], top_k, experts.first, count, experts.weigh_input, self._may_round,
        )  # fmt: skip
        self.caller.call(self.library.stoker_mix_experts, arguments)
        return out

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        (rows, width), strides = logits.shape, activation_strides(logits, 2)
        if not (
            (
                strides
                and width
                and draws.keys.is_contiguous()
                and is_vector_of(draws.keys.view(-1), torch.int32, 2 * rows)
            )
            and is_vector_of(draws.temperatures, torch.float32, rows)
            and is_vector_of(draws.top_ps, torch.float32, rows)
            and is_vector_of(draws.top_ks, torch.int32, rows)
        ):
            return self.caller.fall_back().sample(logits, draws)
        out = logits.new_empty(rows, dtype=torch.int64)
        addresses = [each.data_ptr() for each in (logits, *draws, out)]
        self.caller.call(self.library.stoker_sample, _pack_sample(self._pool, *addresses, rows, width, strides[0]))
        return out

    def _attend(
        self,
        query: Tensor,
        cache: LayerCache,
        batch: AttentionBatch,
        scale: float,
        out: Tensor,
        log_totals: Tensor | None = None,
        visible: Tensor | None = None,
    ) -> bool:
        """False if the C code cannot take these tensors."""
        tables, table_rows, sequences = batch.block_tables, batch.table_rows, batch.context_lengths.shape[0]
        tokens, heads, head_dim = query.shape
        fields, strides = attention_cache_fields(cache.keys, cache.values, head_dim), activation_strides(query, 3)
        table_stride, entry_stride = tables.stride()
        if not (
            (fields and strides and heads % cache.keys.shape[1] == 0)
            and (tables.is_cpu and tables.dtype is torch.int32 and entry_stride == 1)
            and is_vector_of(batch.query_starts, torch.int32, sequences + 1)
            and is_vector_of(batch.context_lengths, torch.int32, sequences)
            and (table_rows is None or is_vector_of(table_rows, torch.int32, sequences))
            and (visible is None or is_vector_of(visible, torch.int32, tokens))
        ):
            return False
        arguments = _pack_attention(
            self._pool, *fields, query.data_ptr(),
            batch.query_starts.data_ptr(), batch.context_lengths.data_ptr(), tables.data_ptr(),
            0 if table_rows is None else table_rows.data_ptr(), 0 if visible is None else visible.data_ptr(),
            out.data_ptr(), 0 if log_totals is None else log_totals.data_ptr(),
            tokens, heads, strides[0], strides[1], sequences, table_stride, *tables.shape, scale,
        )  # fmt: skip
        self.caller.call(self.library.stoker_paged_attention, arguments)
        return True
