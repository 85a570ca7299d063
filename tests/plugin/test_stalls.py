"""What is slow around a plugin does not hold up its calls."""

import asyncio
import contextlib
import logging
import threading

import nodeplug
from nodeplug._lib.host import events
from nodeplug.plugin.observe import logs
from tests.plugin.rig import NAME, Listed
from tools.waiting import eventually


class Blocked(logging.Handler):
    """As a handler whose syslog server has gone. It gives up, so that a failing test ends."""

    def __init__(self):
        super().__init__()
        self.opened = threading.Event()
        self.records = []

    def emit(self, record):
        self.opened.wait(10)
        self.opened.set()
        self.records.append(record)


async def test_a_programs_own_log_handler_may_block(rig, monkeypatch):
    handler, logger = Blocked(), logging.getLogger("nodeplug")
    monkeypatch.setattr(logger, "handlers", [handler])
    directory = rig.plugin_directory
    task = asyncio.create_task(
        nodeplug.serve(Listed(), plugin_directory=directory, log_level="all")
    )
    try:
        await rig.wait_for_resource(NAME)
        assert (await rig.run_pod({NAME: 1})).phase == "Running"
        assert not handler.opened.is_set()
        for _ in range(logs._BACKLOG_RECORDS):
            logging.getLogger("nodeplug.plugin.dra.claims.operations").info("more")
        handler.opened.set()
        await eventually(lambda: any(hasattr(record, "dropped") for record in handler.records))
    finally:
        handler.opened.set()
        task.cancel()
        await asyncio.wait([task])
        logger.setLevel(logging.NOTSET)
    assert any("offering" in record.getMessage() for record in handler.records)
    kept = sum(record.msg == "more" for record in handler.records)
    assert kept + sum(getattr(r, "dropped", 0) for r in handler.records) >= logs._BACKLOG_RECORDS
    assert kept < logs._BACKLOG_RECORDS
    assert logger.handlers == [handler]
    assert not logging.getLogger("nodeplug.plugin.server").filters


async def test_pods_start_while_the_watched_files_are_walked(rig, monkeypatch):
    reached, opened = threading.Event(), threading.Event()

    def slow_entries(directory):
        if directory.endswith("/links"):
            reached.set()
            opened.wait(10)
            opened.set()
        return []

    monkeypatch.setattr(events, "entries", slow_entries)
    (rig.root / "links").mkdir()
    driver = Listed()
    driver.watch = [rig.root / "links/*"]
    with contextlib.ExitStack() as stack:
        stack.callback(opened.set)
        await rig.serve(driver)
        await eventually(reached.is_set)
        assert (await rig.run_pod({NAME: 1})).phase == "Running"
        assert not opened.is_set()
