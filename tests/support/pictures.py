"""Drawn pictures, and chats that hold them."""

import base64
import io
import random

import PIL.Image
import PIL.ImageDraw

from stoker_gateway.backend import Chat, ImageUrl


def scribble(width, height, seed=0):
    chance, picture = random.Random(seed), PIL.Image.new("RGB", (width, height), "white")
    for _ in range(12):
        xs, ys = (sorted(chance.randrange(side + 1) for _ in range(2)) for side in (width, height))
        PIL.ImageDraw.Draw(picture).ellipse((xs[0], ys[0], xs[1], ys[1]), tuple(chance.randbytes(3)))
    return picture


def file_of(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(content):
    file = content if isinstance(content, bytes) else file_of(content)
    return "data:image/png;base64," + base64.b64encode(file).decode()


def template_messages(parts):
    """Each part is text, or stands for an image."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    return [{"role": "user", "content": content}]


def openai_messages(parts):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part.url if isinstance(part, ImageUrl) else data_url(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def chat_of(*parts):
    """A part is text, a picture, a file or an `ImageUrl`."""
    images = [
        part if isinstance(part, ImageUrl) else ImageUrl(data_url(part), f"part {index}")
        for index, part in enumerate(parts)
        if not isinstance(part, str)
    ]
    return Chat(template_messages(parts), images=tuple(images))
