"""What an image costs with SmolVLM on CPU cores: in the gateway, and in the tower beside `transformers`' own."""

import argparse
import base64
import io
import statistics
import time
from collections.abc import Callable

import numpy as np
import PIL.Image
import torch
from transformers import AutoModelForImageTextToText

from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.launch import WorkerSpec
from stoker_core.pixels import unpack
from stoker_core.protocol import Role
from stoker_engine.startup import start_engine
from stoker_gateway.backend import Chat, ImageUrl
from stoker_gateway.images.reader import ImageReader
from stoker_gateway.text.codec import TextCodec

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def median_s(work: Callable[[int], object], repeats: int) -> float:
    seconds = []
    for number in range(repeats):
        began_s = time.perf_counter()
        work(number)
        seconds.append(time.perf_counter() - began_s)
    return statistics.median(seconds)


def chat_with_a_picture() -> Chat:
    """A 1920x1080 JPEG of smooth colours with some grain."""
    chance = np.random.default_rng(0)
    smooth = PIL.Image.fromarray(chance.integers(8, 248, (27, 48, 3), np.uint8)).resize((1920, 1080))
    grainy = (np.asarray(smooth) + chance.normal(0, 3, (1080, 1920, 3))).clip(0, 255).astype(np.uint8)
    PIL.Image.fromarray(grainy).save(file := io.BytesIO(), "JPEG", quality=90)
    url = ImageUrl("data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode(), "image")
    return Chat([{"role": "user", "content": [{"type": "image"}]}], images=(url,))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5, choices=range(1, 14), metavar="1..13")
    arguments = parser.parse_args()
    checkpoint, chat, repeats = open_checkpoint(MODEL), chat_with_a_picture(), arguments.repeats
    files = checkpoint.text_files.files
    codec, reader = TextCodec(files), ImageReader(checkpoint.config.vision.patching, files)
    new_s = median_s(lambda number: reader.encode(chat, {}, codec, f"tenant {number}", 8192), repeats)
    seen_s = median_s(lambda _: reader.encode(chat, {}, codec, "tenant 0", 8192), repeats)
    token_ids, tiles = reader.encode(chat, {}, codec, "", 8192)
    print(f"{len(tiles)} tiles, {len(token_ids)} tokens, {sum(len(tile.packed) for tile in tiles) / 1e6:.1f} MB packed")
    print(f"gateway: {new_s * 1000:.0f} ms for a new file, {seen_s * 1000:.1f} ms for one that it has seen", flush=True)

    spec = WorkerSpec("worker", "model", MODEL, Role.MIXED, "127.0.0.1", device="cpu", threads=arguments.threads)
    tower = start_engine(spec, checkpoint, lambda _: None).runner.model._tower
    own_s = median_s(lambda number: tower.embeddings(tiles[number], slice(None)), repeats)
    torch.set_num_threads(arguments.threads)
    reference = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).model
    planes = [torch.from_numpy(unpack(tile.packed, tile.height, tile.width)).permute(2, 0, 1) for tile in tiles]
    peer_s = median_s(lambda number: reference.get_image_features(planes[number][None, None] / 127.5 - 1), repeats)
    print(f"tower, a tile on {arguments.threads} threads: {own_s:.2f} s; transformers in float32: {peer_s:.2f} s")


if __name__ == "__main__":
    main()
