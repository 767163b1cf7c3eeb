"""Real `llama-server` processes, and a tiny model that both they and our engine serve."""

import json
import shutil
import signal
import string
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from support.checkpoints import END_OF_TURN, TINY_VOCAB_SIZE, write_byte_tokenizer
from support.fleet import DEADLINE_S, eventually
from support.gguf_files import write_gguf
from support.own_fleet import free_url

CONTEXT_TOKENS = 16_384
_INSTALLED = Path(__file__).parents[2] / ".llama" / "bin" / "llama-server"
_HIDDEN, _INNER, _LAYERS, _HEADS, _KV_HEADS = 64, 128, 2, 2, 1


@dataclass(frozen=True)
class TinyLlama:
    folder: Path  # for our engine
    gguf: Path


def write_tiny_llama(folder, seed=0):
    """A token is a byte. It writes only small letters, and never stops: llama-server fails a chat that is no UTF-8."""
    checkpoint = folder / f"tiny-{seed}"
    checkpoint.mkdir(parents=True)
    write_byte_tokenizer(checkpoint)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": TINY_VOCAB_SIZE,
        "hidden_size": _HIDDEN,
        "intermediate_size": _INNER,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "max_position_embeddings": CONTEXT_TOKENS,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
        "eos_token_id": END_OF_TURN,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
    }
    (checkpoint / "config.json").write_text(json.dumps(config))
    vocabulary = json.loads((checkpoint / "tokenizer.json").read_text())["model"]["vocab"]
    tensors = _random_tensors(seed, [vocabulary[letter] for letter in string.ascii_lowercase])
    save_file(tensors, checkpoint / "model.safetensors", {"format": "pt"})
    return TinyLlama(checkpoint, write_gguf(checkpoint, "F32", folder / f"tiny-{seed}.gguf", with_text=True))


def _random_tensors(seed, spoken_ids):
    """Dimension 0 of the residual stream stays positive, and the head uses it to rule out all but `spoken_ids`."""
    random, kv_width = np.random.default_rng(seed), _HIDDEN // _HEADS * _KV_HEADS
    shapes = {
        "self_attn.q_proj": (_HIDDEN, _HIDDEN),
        "self_attn.k_proj": (kv_width, _HIDDEN),
        "self_attn.v_proj": (kv_width, _HIDDEN),
        "self_attn.o_proj": (_HIDDEN, _HIDDEN),
        "mlp.gate_proj": (_INNER, _HIDDEN),
        "mlp.up_proj": (_INNER, _HIDDEN),
        "mlp.down_proj": (_HIDDEN, _INNER),
    }
    embedding, head = random.normal(size=(TINY_VOCAB_SIZE, _HIDDEN)), random.normal(0, 0.3, (TINY_VOCAB_SIZE, _HIDDEN))
    embedding[:, 0], head[:, 0], head[spoken_ids, 0] = 1, -500, 0
    tensors = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": np.ones(_HIDDEN)}
    for layer in (f"model.layers.{index}" for index in range(_LAYERS)):
        tensors |= {f"{layer}.{name}": random.normal(0, 0.2, shape) for name, shape in shapes.items()}
        tensors |= {f"{layer}.{name}_layernorm": np.ones(_HIDDEN) for name in ("input", "post_attention")}
        tensors[f"{layer}.self_attn.o_proj"][0] = tensors[f"{layer}.mlp.down_proj"][0] = 0
    return {f"{name}.weight": values.astype(np.float32) for name, values in tensors.items()}


def llama_command(model="{source}", port="{port}", *flags, metrics=True):
    """With no arguments, a launched worker's `command`."""
    program = str(_INSTALLED) if _INSTALLED.exists() else shutil.which("llama-server")
    assert program, "this needs llama-server: `make llama` installs it"
    frugal = ["--threads", "1", "--threads-http", "16", "--poll", "0", "--no-warmup", "--fit", "off"]
    return [program, "-m", str(model), "--port", str(port), *frugal, *["--metrics"] * metrics, *map(str, flags)]


class LlamaServer:
    """It keeps its URL when it is killed and started again. Its log lies beside the model."""

    def __init__(self, model, *flags, metrics=True, host="127.0.0.1"):
        self.url = free_url(host)
        port = self.url.rpartition(":")[2]
        self._command = llama_command(model, port, "--host", host, *flags, metrics=metrics)
        self.log, self.process = Path(model).with_name(f"llama-{port}.log"), None

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

        def healthy():
            assert self.process.poll() is None, self.log.read_text()[-2000:]
            with suppress(OSError):
                return self.get("/health")

        eventually(healthy, "llama-server to load")

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def get(self, path):
        with urllib.request.urlopen(self.url + path, timeout=DEADLINE_S) as response:
            return response.read().decode()

    def metric(self, name):
        lines = self.get("/metrics").splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"llamacpp:{name} "))

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
