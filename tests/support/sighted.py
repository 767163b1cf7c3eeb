"""Tiny models that take images, and what `transformers` makes of a chat with some."""

import ast
import functools
import json
import math
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
from tokenizers import Tokenizer

from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.protocol import Submit
from stoker_gateway.images.reader import ImageReader
from stoker_gateway.text.codec import TextCodec
from support.checkpoints import edit_config, edit_tensors, write_tiny_checkpoint
from support.generating import GREEDY, assert_answers_match
from support.oracle import Oracle
from support.pictures import chat_of, scribble, template_messages

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIGHTED = ["kimi", "idefics3"]
PLACEHOLDER_ID = 257
_SPECIAL_TOKENS = {
    "kimi": ["<|media_pad|>", "<|media_begin|>", "<|media_end|>"],
    "idefics3": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"],
}
_PLACES = {"kimi": "<|media_begin|><|media_pad|><|media_end|>", "idefics3": "<image>"}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PLACE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|end|>{% endfor %}assistant:"
)
_TOWER = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
_PUBLISHED_NAMES = {
    "language_model.model.blocks.": "language_model.model.layers.",
    "model.mm_projector.": "mm_projector.",
    "vision_tower.encoder.patch_embed.": "vision_tower.patch_embed.",
}


def write_sighted(root, kind, seed=0):
    if (folder := root / f"sighted-{kind}").exists():
        return folder
    if kind == "kimi":
        write_tiny_checkpoint(folder, "deepseek_v3", seed=seed, n_group=1, topk_group=1)
        tower = _TOWER | {"pos_emb_height": 6, "pos_emb_width": 6}
        own = {"projection_hidden_size": 48, "video_token_id": 263}
    else:
        write_tiny_checkpoint(folder, seed=seed, pad_token_id=263)
        tower, own = _TOWER | {"image_size": 32, "patch_size": 4}, {"scale_factor": 2, "pad_token_id": 263}
        tiling = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
        (folder / "preprocessor_config.json").write_text(json.dumps(tiling))
    config = transformers.AutoConfig.for_model(
        "kimi_k25" if kind == "kimi" else kind,
        text_config=json.loads((folder / "config.json").read_text()),
        vision_config=tower,
        image_token_id=PLACEHOLDER_ID,
        tie_word_embeddings=False,
        **own,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.state_dict().items():  # far from the ones and zeros that some start as
            spread = 0.3 if parameter.dim() == 1 or "position" in name else 1.5 / math.sqrt(parameter[0].numel())
            parameter.normal_(float("norm" in name and name.endswith("weight")), spread)
        # If it drew a placeholder, `transformers` would take that for part of an image.
        model.lm_head.weight[256:] = 0
    model.bfloat16().save_pretrained(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(_SPECIAL_TOKENS[kind])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("PLACE", _PLACES[kind]))
    return folder


def respell_as_published(folder):
    """A Kimi that `transformers` saved takes the names and keys of the one that Moonshot publishes."""

    def published(name):
        return next((name.replace(a, b, 1) for a, b in _PUBLISHED_NAMES.items() if name.startswith(a)), name)

    edit_tensors(folder, lambda tensors: {published(name): tensor for name, tensor in tensors.items()})
    tower = {f"vt_{key}": size for key, size in _TOWER.items()} | {"init_pos_emb_height": 6, "init_pos_emb_width": 6}
    changes = {"architectures": ["KimiK25ForConditionalGeneration"], "media_placeholder_token_id": PLACEHOLDER_ID}
    edit_config(folder, ["image_token_id"], vision_config=tower, **changes)


@functools.cache
def _navit_resize():
    """The sizing of `transformers`' Kimi processor, whose module needs torchvision for the rest."""
    path = Path(transformers.__file__).parent / "models/kimi_k25/image_processing_kimi_k25.py"
    body = [each for each in ast.parse(path.read_text()).body if getattr(each, "name", "") == "navit_resize"]
    exec(compile(ast.Module(body, []), path, "exec"), scope := {"math": math})
    return scope["navit_resize"]


def kimi_sizes(width, height):
    """Once shrunk and once padded, each as width and height."""
    return [size[::-1] for size in _navit_resize()(height, width, 14, 2, 16384, 512)]


def _kimi_inputs(pictures):
    patches, grids = [], []
    for picture in pictures:
        shrunk, (width, height) = kimi_sizes(*picture.size)
        planes = torch.tensor(np.array(picture.resize(shrunk, PIL.Image.BICUBIC))).permute(2, 0, 1) / 255
        planes = (torch.nn.functional.pad(planes, (0, width - shrunk[0], 0, height - shrunk[1])) - 0.5) / 0.5
        patches.append(torch.nn.functional.unfold(planes, 14, stride=14).T.reshape(-1, 3, 14, 14))
        grids.append([1, height // 14, width // 14])
    return {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids)}


def idefics3_processor(source, tokens_per_tile):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    pictures = transformers.Idefics3ImageProcessorPil.from_pretrained(source)
    return transformers.Idefics3Processor(pictures, tokenizer, tokens_per_tile)


class SightedOracle(Oracle):
    def __init__(self, source):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32).eval()
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
        self._source, self._pixels = source, {}

    def look_at(self, parts):
        """The prompt's tokens. Whatever is asked next is about these pictures."""
        config, pictures = self.model.config, [part for part in parts if not isinstance(part, str)]
        text = self.tokenizer.apply_chat_template(template_messages(parts), add_generation_prompt=True, tokenize=False)
        if config.model_type == "idefics3":
            side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
            self._pixels = dict(idefics3_processor(self._source, side**2)(pictures, text, return_tensors="pt"))
            del self._pixels["attention_mask"]
            return self._pixels.pop("input_ids")[0].tolist()
        self._pixels = _kimi_inputs(pictures)
        counts = iter((self._pixels["image_grid_thw"].prod(1) // 4).tolist())
        runs = ([each] * (next(counts) if each == PLACEHOLDER_ID else 1) for each in self.tokenizer.encode(text))
        return [each for run in runs for each in run]

    @torch.no_grad()
    def logits(self, prompt, output):
        return self.model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output), **self._pixels).logits[0]

    def continuation(self, prompt, max_tokens, **options):
        """The greedy tokens, and the log-probability of each."""
        inputs = torch.tensor([prompt])
        options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True} | self._pixels
        made = self.model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=max_tokens, **options)
        return made.sequences[0, len(prompt) :].tolist(), torch.cat(made.logits).log_softmax(1).amax(1).tolist()


@functools.cache
def sighted_oracle(source):
    return SightedOracle(str(source))


class Reading:
    """A gateway's part, without the gateway."""

    def __init__(self, source):
        checkpoint = open_checkpoint(str(source))
        self.codec = TextCodec(checkpoint.text_files.files)
        self.reader = ImageReader(checkpoint.config.vision.patching, checkpoint.text_files.files)

    def encode(self, *parts, tenant="", limit_tokens=100_000):
        return self.reader.encode(chat_of(*parts), {}, self.codec, tenant, limit_tokens)


_WIDE, _TWIN, _TALL = scribble(250, 130), scribble(250, 130, seed=1), scribble(45, 170, seed=2)
CHATS = [
    ["Look: ", _WIDE, "What is it?"],
    ["Look: ", _TWIN, "What is it?"],  # the same tokens
    [_TALL, _WIDE, " or ", scribble(3, 2)],
    ["Look: ", _WIDE, "And now?"],
]


def sighted_requests(folder, max_tokens=8):
    reading = Reading(folder)
    return [
        Submit(str(index), token_ids, len(token_ids), max_tokens, GREEDY, images=images)
        for index, (token_ids, images) in enumerate(reading.encode(*parts) for parts in CHATS)
    ]


def assert_sees_as_transformers(folder, requests, tokens, logprobs, margin=1e-3):
    oracle = sighted_oracle(folder)
    for request in requests:
        assert request.token_ids == oracle.look_at(CHATS[int(request.request_id)])
        assert_answers_match([request], tokens, logprobs, oracle, margin)
