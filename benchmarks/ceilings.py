"""What this machine's memory and arithmetic allow, and so the most tokens a second that any engine could make."""

import os
import platform
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from stoker_core.checkpoint.architecture import ModelConfig

ELEMENT_BYTES = 2


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float
    operations_per_s: float

    @classmethod
    def measure(cls, threads: int) -> "Ceilings":
        native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        with tempfile.TemporaryDirectory() as folder:
            program, source = Path(folder) / "ceilings", Path(__file__).with_suffix(".c")
            flags = ["-O2", native, "-ffp-contract=fast", "-pthread"]
            subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", program], check=True)
            return cls(*map(float, subprocess.check_output([program, str(threads)]).split()))

    def __str__(self) -> str:
        return f"{self.bytes_per_s / 1e9:.1f} GB/s of reads, {self.operations_per_s / 1e9:.0f} GFLOP/s in float32"

    def tokens_per_s(self, config: ModelConfig, streams: int, rows: int, context_tokens: float) -> float:
        """Of a dense model's step with `rows` tokens of each stream, which attend to `context_tokens` on average.

        The products and attention each take as long as their reading or their arithmetic, whichever is longer.
        """
        head_values = config.head_dim * 2 * (config.heads + config.kv_heads)
        layer_weights = config.layers * config.hidden_size * (head_values + 3 * config.mlp_size)
        head_weights = config.vocab_size * config.hidden_size
        products_s = self._seconds(layer_weights + head_weights, streams * (rows * layer_weights + head_weights))
        per_head = streams * context_tokens * config.layers * 2 * config.head_dim
        return streams * rows / (products_s + self._seconds(per_head * config.kv_heads, per_head * config.heads * rows))

    def _seconds(self, elements_read: float, multiply_adds: float) -> float:
        return max(ELEMENT_BYTES * elements_read / self.bytes_per_s, 2 * multiply_adds / self.operations_per_s)
