"""For tests of the model store."""

import asyncio
import shutil


async def until(condition):
    async with asyncio.timeout(90):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result


def listed(store, key):
    return next(each for each in store.status().pulls if each.key == key)


async def ended(store, key):
    await until(lambda: listed(store, key).version or listed(store, key).error)
    return listed(store, key)


async def pull(store, source, version_id=None, key="pull"):
    store.stop_pull(key)
    store.start_pull(key, str(source), version_id)
    return await ended(store, key)


async def stored_ids(store):
    return [holding.version.id for holding in (await store.inventory()).versions]


def flip_byte(path, mask=1):
    """In place, at the end, where it leaves a safetensors header valid."""
    with path.open("r+b") as file:
        file.seek(-2, 2)
        (byte,) = file.read(1)
        file.seek(-2, 2)
        file.write(bytes([byte ^ mask]))


def variant(model, folder, number):
    shutil.copytree(model, folder)
    flip_byte(folder / "model.safetensors", number)
    return folder


def large_files(root):
    """One path for each file of weights under `root`, however many names it has."""
    files = [path for path in root.rglob("*") if path.is_file() and path.stat().st_size > 100_000]
    return list({path.stat().st_ino: path for path in files}.values())
