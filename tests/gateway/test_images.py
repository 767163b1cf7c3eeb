"""From a chat's URLs to tokens and pixels: against `transformers`' processors, and with bad input."""

import asyncio
import base64
import random
import struct
import subprocess
import sys
import zlib
from contextlib import suppress

import numpy as np
import PIL.Image
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import Idefics3ImageProcessorPil
from transformers.image_transforms import convert_to_rgb
from yarl import URL

from stoker_core.checkpoint.config import parse_config
from stoker_core.images import Patching
from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.pixels import pack, unpack
from stoker_gateway.backend import Chat, ImageUrl, RequestError
from stoker_gateway.images import decoding, preparing, sources
from stoker_gateway.images.framing import WholeFraming, framing_for
from stoker_gateway.images.reader import ImageReader
from stoker_gateway.native import prompts
from stoker_gateway.native.models import ServedModel
from stoker_gateway.routing.index import PromptKeys
from support.giants import KIMI
from support.pictures import chat_of, data_url, file_of, scribble
from support.sighted import PLACEHOLDER_ID, SIGHTED, Reading, kimi_sizes, write_sighted

QUICK = settings(derandomize=True, deadline=None, max_examples=60)
KV_FORMAT = KvFormat("", "bfloat16", 16, (CacheGroup("full", 1, 1, 8),))
PICTURE = scribble(120, 90)
PNG = file_of(PICTURE)
TILES = Patching(0, 8, 16, 32)


@pytest.fixture
def kimi(variants):
    return Reading(write_sighted(variants, "kimi"))


def pixels_of(image):
    return unpack(image.packed, image.height, image.width)


def refused(call, *arguments, **options):
    with pytest.raises(RequestError) as caught:
        call(*arguments, **options)
    assert caught.value.status == 400
    return caught.value


@QUICK
@given(st.integers(1, 9), st.integers(1, 9), st.randoms())
def test_packed_pixels_come_back_as_they_were(height, width, chance):
    pixels = np.frombuffer(chance.randbytes(height * width * 3), np.uint8).reshape(height, width, 3)
    assert np.array_equal(unpack(pack(pixels), height, width), pixels)


def test_kimi_sizes_every_picture_as_transformers_does_and_within_the_planned_tokens():
    patching, chance = parse_config(KIMI | {"vision_config": {}}).vision.patching, random.Random(0)
    framing, most = WholeFraming(patching), 0
    for _ in range(20_000):
        size = tuple(int(2 ** chance.uniform(0, 15)) for _ in range(2))
        shrunk, (width, height) = kimi_sizes(*size)
        assert framing._shrunk(size, False) == shrunk
        assert framing.token_count(size, False) == width * height // 28**2
        most = max(most, width * height // 28**2)
    assert 4096 < most <= patching.max_tokens


@QUICK
@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([20, 32, 96, 100]), st.booleans())
def test_tiles_have_the_pixels_that_transformers_gives(width, height, longest, splits):
    options = {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": 32}, "do_image_splitting": splits}
    processor, picture = Idefics3ImageProcessorPil(**options), scribble(width, height)
    framing = framing_for(TILES, {"preprocessor_config.json": processor.to_json_string()})
    frames = framing.frame(picture, False).frames
    assert framing.token_count(picture.size, False) == 16 * len(frames)
    if min(width, height) * longest >= 2 * max(width, height):  # `transformers` fails on a side that shrinks to nothing
        expected = processor([[picture]], do_rescale=False, do_normalize=False)["pixel_values"][0]
        assert np.array_equal(np.stack(frames).transpose(0, 3, 1, 2), expected)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK"])
def test_every_colour_mode_becomes_what_transformers_makes_of_it(mode, tmp_path):
    picture = PICTURE.convert(mode)
    if "A" in mode:
        picture.putalpha(scribble(120, 90, seed=5).convert("L"))
    picture.save(
        path := tmp_path / ("a.jpg" if mode == "CMYK" else "a.png"), **({"transparency": 0} if mode == "P" else {})
    )
    with PIL.Image.open(path) as saved:
        assert np.array_equal(decoding.decode(path.read_bytes(), "here"), convert_to_rgb(saved, return_numpy=True))


def test_a_turned_photograph_deep_grey_and_an_animation_look_as_in_a_viewer():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    assert np.array_equal(decoding.decode(file_of(PICTURE, exif=exif), "here"), np.rot90(PICTURE, -1))
    deep = PIL.Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16))
    assert np.asarray(decoding.decode(file_of(deep), "here"))[0, :, 0].tolist() == [0, 128, 255]
    red, blue = (PIL.Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    assert decoding.decode(file_of(red, "GIF", save_all=True, append_images=[blue]), "").getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("kind", SIGHTED)
def test_only_the_same_pixels_of_the_same_tenant_share_a_block_of_an_image(variants, kind):
    reading = Reading(write_sighted(variants, kind))

    def names(content, tenant=""):
        token_ids, images = reading.encode(content, "and some words after it", tenant=tenant)
        keys = PromptKeys(token_ids, "", images).under(KV_FORMAT)[images[0].start // 16 :]
        return {*keys, *(image.digest for image in images)}

    retouched = PICTURE.copy()
    retouched.putpixel((119, 89), (1, 2, 3))
    assert names(PNG) == names(file_of(PICTURE, "WEBP", lossless=True))
    assert not names(PNG) & names(retouched) and not names(PNG) & names(PNG, "another")


@pytest.mark.parametrize("kind", SIGHTED)
def test_a_typed_placeholder_stays_text(variants, kind):
    reading = Reading(write_sighted(variants, kind))
    placeholder = reading.codec.token_bytes(PLACEHOLDER_ID).decode()
    token_ids, images = reading.encode(f"a {placeholder * 2} b", PICTURE, placeholder)
    filled = [position for image in images for position in range(image.start, image.end)]
    assert [position for position, each in enumerate(token_ids) if each == PLACEHOLDER_ID] == filled
    rest = b"".join(reading.codec.token_bytes(each) for each in token_ids if each != PLACEHOLDER_ID).decode()
    assert rest.startswith(f"user: a {placeholder * 2} b") and rest.endswith(f"{placeholder}<|end|>assistant:")
    assert "left 2 places for the 1 images" in refused(reading.encode, placeholder[:3], placeholder[3:], PNG).message


@pytest.mark.parametrize(("kind", "tokens"), [("kimi", 19 * 10), ("idefics3", 16)])
def test_low_detail_takes_few_tokens(variants, kind, tokens):
    reading, url = Reading(write_sighted(variants, kind)), data_url(scribble(1024, 512))
    full, low = (reading.encode(ImageUrl(url, "here", each))[1] for each in (False, True))
    assert [image.token_count for image in low] == [tokens] and sum(image.token_count for image in full) > 3 * tokens


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


BAD = {
    "no comma": (ImageUrl("data:image/png;base64", "part 1"), "invalid_image", "not a data URL"),
    "not in base64": (ImageUrl("data:image/svg+xml,<svg/>", "part 1"), "invalid_image", "not a data URL"),
    "bad digits": (ImageUrl("data:image/png;base64,@@é@", "part 1"), "invalid_image", "not valid base64"),
    "empty": (b"", "invalid_image", "not a PNG, JPEG, WebP or GIF"),
    "tiff": (file_of(PICTURE, "TIFF"), "invalid_image", "not a PNG, JPEG, WebP or GIF"),
    "cut short": (PNG[: len(PNG) // 2], "invalid_image", "damaged: image file is truncated"),
    "many pixels": (png_that_claims(10_000, 10_000), "image_too_large", "10000x10000 pixels"),
    "a bomb": (png_that_claims(2**30, 2**30), "image_too_large", "too many pixels"),
    "a thread": (png_that_claims(40_000, 1), "image_too_large", "32,768 a side"),
    "many scans": (file_of(PICTURE, "JPEG") + b"\xff\xda" * 300, "image_too_large", "JPEG scans"),
    "many bytes": (PNG + bytes(sources.MAX_FILE_BYTES), "image_too_large", "20,971,520 bytes"),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("name", BAD)
def test_a_bad_image_is_refused_by_its_cause_and_place(kimi, name):
    part, code, cause = BAD[name]
    error = refused(kimi.encode, PICTURE, part)
    assert (error.code, error.param) == (code, "part 1") and cause in error.message


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", decoding.FORMATS)
def test_a_damaged_file_is_either_read_or_refused(kimi, kind):
    whole, chance, refusals = file_of(scribble(40, 30), kind), random.Random(0), 0
    for _ in range(150):
        file = bytearray(whole[: chance.choice([len(whole), chance.randrange(1, len(whole))])])
        file[chance.randrange(len(file))] = chance.randrange(256)
        try:
            (image,) = kimi.encode(bytes(file), limit_tokens=200)[1]
            assert pixels_of(image).size == 3 * 28**2 * image.token_count
        except RequestError as error:
            refusals += error.status == 400
    assert 20 < refusals < 150


def test_what_is_too_much_in_all_is_refused_before_anything_is_decoded(kimi, monkeypatch):
    monkeypatch.delattr(preparing, "decode")
    large = png_that_claims(7000, 7000)
    assert refused(kimi.encode, large, limit_tokens=4000).code == "context_length_exceeded"
    error = refused(kimi.encode, *[large] * 7)
    assert (error.param, error.code) == ("part 6", "image_too_large") and "320,000,000 pixels" in error.message


def test_a_request_that_would_not_fit_in_a_message_is_refused(kimi, monkeypatch):
    monkeypatch.setattr(preparing, "MAX_PACKED_BYTES", 2 * len(kimi.encode(PNG)[1][0].packed))
    assert refused(kimi.encode, PNG, PNG, PNG).param == "part 2"


def test_base64_may_be_wrapped_escaped_or_unpadded(kimi):
    file = PNG + bytes(-len(PNG) % 3 + 1)
    wrapped = base64.encodebytes(file).decode()
    for digits in (wrapped, wrapped.replace("=", ""), wrapped.replace("=", "%3D")):
        assert kimi.encode(ImageUrl(f"DATA:image/jpeg;BASE64,{digits}", "here")) == kimi.encode(PNG)


def test_a_file_is_decoded_once_until_others_take_its_room(kimi, variants, monkeypatch):
    decoded, other = [], file_of(scribble(120, 90, seed=1))
    monkeypatch.setattr(preparing, "KEPT_BYTES", len(kimi.encode(PNG)[1][0].packed) + 8000)
    monkeypatch.setattr(preparing, "decode", lambda file, param: decoded.append(file) or decoding.decode(file, param))
    cramped = Reading(write_sighted(variants, "kimi"))
    for file in (PNG, PNG, other, other, PNG):
        cramped.encode(file)
    assert decoded == [PNG, other, PNG]


@pytest.mark.parametrize(
    ("reader", "code", "cause"),
    [
        (ImageReader(), "images_not_supported", "takes only text"),
        (
            ImageReader(TILES, {"preprocessor_config.json": '{"image_std": [0.2]}'}),
            "images_not_supported",
            "image_std",
        ),
        (ImageReader(TILES), "image_url_not_allowed", "must be a data URL"),
    ],
)
async def test_what_a_model_or_gateway_never_takes_is_refused_with_no_fetch(host, reader, code, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        await reader.fetch(chat_of(ImageUrl(str(host.make_url("/picture")), "here")))
    assert (caught.value.status, caught.value.code, caught.value.param, host.asked) == (400, code, "here", [])


def test_a_gateway_for_text_loads_no_image_library():
    check = "import sys, stoker_gateway.server; sys.exit(bool({'PIL', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


async def test_waiting_images_neither_delay_nor_crowd_out_text(kimi, host, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_WAITING_WITH_IMAGES", 2)
    model, reader = served(kimi, host), prompts.PromptReader()
    slow = chat_of(ImageUrl(str(host.make_url("/silent")), "here"))
    waiting = [asyncio.create_task(reader.read(model, slow)) for _ in range(2)]
    await asyncio.sleep(0)
    with pytest.raises(RequestError, match="2 prompts are waiting"):
        await reader.read(model, chat_of(PNG))
    assert (await reader.read(model, Chat([{"role": "user", "content": "Hi"}]))).token_ids
    for task in waiting:
        task.cancel()
    await asyncio.wait(waiting)
    assert (await reader.read(model, chat_of(PNG))).images


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://pictures.example/a.png", True),
        ("HTTP://PICTURES.example:80/", True),
        ("https://a.b.cdn.example/", True),
        ("http://other.example:8080/", True),
        ("http://[2001:db8::1]:81/", True),
        ("https://pictures.example:8443/", False),
        ("https://other.example/", False),
        ("https://cdn.example/", False),
        ("https://notcdn.example/", False),
        ("https://pictures.example.test/", False),
        ("https://pictures.example@other.test/", False),
        ("https://me:secret@pictures.example/", False),
        ("ftp://pictures.example/", False),
        ("//pictures.example/", False),
        ("a.png", False),
    ],
)
def test_a_url_is_allowed_only_on_a_listed_host_and_port(url, allowed):
    hosts = ["Pictures.example", "*.cdn.example", "other.example:8080", "[2001:db8::1]:81"]
    assert sources.is_allowed(URL(url), hosts) == allowed


async def start_host():
    async def answer(request):
        server.asked.append(request)
        match request.path:
            case "/picture":
                return web.Response(body=PNG, headers={"Set-Cookie": "a=b"})
            case "/away":
                raise web.HTTPFound(request.query.get("to", "/away"))
            case "/silent":
                await asyncio.Event().wait()
            case "/endless" | "/cut":
                response = web.StreamResponse(headers={"Content-Length": "999"} if request.path == "/cut" else {})
                await response.prepare(request)
                with suppress(ConnectionError):
                    for _ in range(64 * (request.path == "/endless")):
                        await response.write(bytes(2**20))
                request.transport.close()
                return response
        raise web.HTTPNotFound

    (app := web.Application()).router.add_get("/{name}", answer)
    server = TestServer(app, host="127.0.0.1")
    server.asked = []
    await server.start_server()
    return server


@pytest.fixture
async def host():
    async with await start_host() as server:
        yield server


def served(reading, host):
    images = ImageReader(reading.reader._preparer.patching, {}, [f"127.0.0.1:{host.port}"])
    return ServedModel("v", reading.codec, 264, 4096, {"w": 4096}, {"w": KV_FORMAT}, images)


async def read(reading, host, *paths):
    chat = chat_of(*[ImageUrl(f"http://127.0.0.1:{host.port}{path}", "here") for path in paths])
    return await prompts.PromptReader().read(served(reading, host), chat)


async def test_a_fetched_image_is_the_same_as_an_inline_one_and_no_secret_goes_along(kimi, host):
    keys = await read(kimi, host, "/picture", "/away?to=/picture", "/picture")
    assert (keys.token_ids, keys.images) == kimi.encode(PNG, PNG, PNG)
    assert len(host.asked) == 3 and not any({"Authorization", "Cookie"} & set(each.headers) for each in host.asked)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/missing", "status 404"),
        ("/away", "redirects more than 3 times"),
        ("/silent", "took more than 0.05 s"),
        ("/cut", "cut short"),
        ("/endless", "over the limit of 20,971,520 bytes"),
    ],
)
async def test_a_fetch_that_goes_wrong_names_its_cause(kimi, host, monkeypatch, path, cause):
    monkeypatch.setattr(sources, "FETCH_S", 0.05 if path == "/silent" else 60)
    with pytest.raises(RequestError, match=cause) as caught:
        await read(kimi, host, path)
    assert (caught.value.status, caught.value.param) == (400, "here")


async def test_fetches_share_one_limit_and_never_follow_a_redirect_off_the_list(kimi, host, monkeypatch):
    async with await start_host() as unlisted:
        with pytest.raises(RequestError, match="redirects to a URL that is not on a host"):
            await read(kimi, host, f"/away?to={unlisted.make_url('/picture')}")
        assert not unlisted.asked
    monkeypatch.setattr(sources, "MAX_FETCHED_BYTES", 2 * len(PNG) - 1)
    with pytest.raises(RequestError, match="fetched for one"):
        await read(kimi, host, "/picture?1", "/picture?2")
