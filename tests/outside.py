"""Using nodeplug from outside: its command, and its listener."""

import asyncio
import json
import socket
import sys
import urllib.request
from importlib.metadata import distribution
from pathlib import Path

from click.testing import CliRunner

NODEPLUG = [sys.executable, "-m", "nodeplug"]
FACTS = Path(__file__).parent / "doctor/facts-v1.json"
SECONDS = 60


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


async def scrape(address, path="/metrics"):
    def get():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{address}{path}", timeout=SECONDS) as response:
            return response.read().decode()

    return await asyncio.to_thread(get)


def run(*arguments):
    main = distribution("nodeplug").entry_points.select(group="console_scripts")["nodeplug"].load()
    return CliRunner().invoke(main, [*map(str, arguments)])


def document(command, *arguments):
    result = run(command, "--json", *arguments)
    assert result.stdout, (result.stderr, result.exception)
    return json.loads(result.stdout)
