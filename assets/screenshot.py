"""Saves the console of a running fleet as an SVG: `screenshot.py FILE [COLUMNS ROWS [KEY...]]`."""

import asyncio
import sys
from pathlib import Path

from stoker_console.ui.app import ConsoleApp
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.fleet_file.files import find_fleet_file, load_fleet


async def main(file: str, columns: str = "120", rows: str = "36", *keys: str) -> None:
    async with connect(load_fleet(find_fleet_file(None))) as client, client.following():
        await client.refresh()
        app = ConsoleApp(client)
        async with app.run_test(size=(int(columns), int(rows))) as pilot:
            await pilot.press(*keys)
            await pilot.pause(1.5)  # for a forecast or a preview to arrive
            picture = app.export_screenshot(title="stoker")
    # Renderers other than browsers collapse runs of spaces, and do not squeeze Fira Code into its cells.
    picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)
    Path(file).write_text(picture.replace("font-size: 20px", "font-size: 19.825px"))


asyncio.run(main(*sys.argv[1:]))
