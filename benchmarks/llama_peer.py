"""llama.cpp's library as `make peers` compiles it, driven in a bare loop with no server in the way."""

import ctypes
import time
from dataclasses import dataclass
from pathlib import Path

import llama_cpp as llama
import numpy as np


@dataclass(frozen=True)
class Settings:
    weights: str  # "F16" or "BF16"
    flash_attention: bool

    def __str__(self) -> str:
        return f"{self.weights}, flash attention {'on' if self.flash_attention else 'off'}"


@llama.llama_log_callback
def _keep_quiet(level: int, text: bytes, _: object) -> None: ...


class LlamaPeer:
    """The counterpart of `InProcess`. Each stream has a cache of its own, which is llama.cpp's faster way."""

    def __init__(self, path: Path, settings: Settings, threads: int, streams: int, context_tokens: int) -> None:
        llama.llama_log_set(_keep_quiet, None)
        llama.llama_backend_init()
        self._model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        options.n_threads = options.n_threads_batch = threads
        options.n_seq_max, options.n_ctx, options.n_batch = streams, streams * context_tokens, context_tokens
        options.kv_unified, options.flash_attn_type = False, int(settings.flash_attention)
        self._context = llama.llama_init_from_model(self._model, options)
        self._memory = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_init(context_tokens, 0, 1)
        self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._prompt: list[int] = []

    def features(self) -> str:
        return f"llama-cpp-python {llama.__version__}; {llama.llama_print_system_info().decode().strip(' |')}"

    def prefill_s(self, prompt: list[int]) -> float:
        llama.llama_memory_seq_rm(self._memory, 0, -1, -1)
        began_s = time.perf_counter()
        self._step([(0, position, token_id) for position, token_id in enumerate(prompt)], outputs=1)
        return time.perf_counter() - began_s

    def hold(self, prompt: list[int], streams: int) -> None:
        llama.llama_memory_clear(self._memory, False)
        self.prefill_s(prompt)
        for stream in range(1, streams):
            llama.llama_memory_seq_cp(self._memory, 0, stream, -1, -1)
        self._prompt = prompt

    def decode(self, firsts: list[int], steps: int) -> tuple[float, list[list[int]]]:
        start = len(self._prompt)
        llama.llama_memory_seq_rm(self._memory, -1, start, -1)
        made, began_s = [firsts], 0.0
        for step in range(1 + steps):
            if step == 1:
                began_s = time.perf_counter()
            rows = [(stream, start + step, token_id) for stream, token_id in enumerate(made[-1])]
            made.append(self._step(rows, outputs=len(rows)))
        return time.perf_counter() - began_s, [list(stream) for stream in zip(*made[1:], strict=True)]

    def _step(self, rows: list[tuple[int, int, int]], outputs: int) -> list[int]:
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (stream, position, token_id) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.n_seq_id[row], batch.seq_id[row][0] = token_id, position, 1, stream
            batch.logits[row] = row >= len(rows) - outputs
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = ctypes.cast(llama.llama_get_logits(self._context), ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(logits, (outputs, self._vocab_size)).argmax(1).tolist()
