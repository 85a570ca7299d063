"""From flags, variables and a file to the configuration in use.

`Sources` combines them, in that order of precedence. `LiveConfig` follows the file: a change counts
once it has settled, and a bad one leaves the last good configuration in use.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nodeplug import ConfigError
from nodeplug._names import full_name
from nodeplug.agent import globs
from nodeplug.agent.config import value_readers
from nodeplug.agent.config.chart_keys import CHART_KEYS
from nodeplug.agent.config.document import MAX_BYTES, parse
from nodeplug.agent.config.readers import Reader, SectionReader, read
from nodeplug.agent.config.settings import (
    API,
    LOG_LEVEL,
    MAX_NODE_DEVICES,
    RESOURCES,
    File,
    ResourceEntry,
)
from nodeplug.agent.config.tree import ConfigProblem, ConfigProblems, Location, Node, Pairs, Scalar
from nodeplug.model import Api

log = logging.getLogger(__name__)

# Half of a file that is written in place can be valid, and end at `path: /dev/`.
SETTLE_SECONDS = 1.0
DEFAULT_DOMAIN = "devic.es"
SEARCHED = (Path("/etc/generic-device-plugin"), Path())
_NAMES = ("config.json", "config.toml", "config.yaml", "config.yml", "config")
_EXAMPLE = "{name: fuse, groups: [{paths: [{path: /dev/fuse}]}]}"


@dataclass(frozen=True)
class ServeOptions:
    """Settings for the command that serves the agent; None where nothing sets them."""

    plugin_directory: str | None
    listen: str | None
    log_level: str | None


@dataclass(frozen=True)
class Config:
    """Its resources have their full name and their API.

    elsewhere: the resources that `nodes` keeps off this node.
    for_the_chart: the file's keys that only the Helm chart reads.
    """

    domain: str
    options: ServeOptions
    resources: tuple[ResourceEntry, ...]
    warnings: Sequence[str]
    elsewhere: tuple[ResourceEntry, ...]
    for_the_chart: tuple[str, ...]


@dataclass(frozen=True)
class Sources:
    file: Path | None
    devices: Sequence[str]
    domain: str | None
    api: Api | None
    environ: Mapping[str, str]
    node_name: str | None = None

    def read_file(self) -> bytes:
        """The file's bytes, of which one more than the limit is enough to refuse it."""
        if self.file is None:
            return b""
        try:
            with open(self.file, "rb") as file:
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            fix = "give --config the path of a YAML, JSON or TOML file"
            mistake = ConfigProblem(
                Location(str(self.file)), f"it cannot be read: {error.strerror}", fix
            )
            raise ConfigProblems([mistake]).as_error() from None

    def load(self, data: bytes) -> Config:
        """The configuration, given the file's bytes. Raises ConfigError with every problem."""
        problems = ConfigProblems()
        file, for_the_chart = self._file(data, problems)
        entries = self._flags(problems) if self.devices else file.devices
        domain = (
            _given(value_readers.DOMAIN, "--domain", self.domain, problems)
            or _given(value_readers.DOMAIN, "$DOMAIN", self.environ.get("DOMAIN"), problems)
            or file.domain
            or DEFAULT_DOMAIN
        )
        api = _given(API, "--api", self.api, problems) or file.api or "device-plugin"
        options = ServeOptions(
            self.environ.get("PLUGIN_DIRECTORY") or file.plugin_directory,
            self.environ.get("LISTEN") or file.listen,
            _given(LOG_LEVEL, "$LOG_LEVEL", self.environ.get("LOG_LEVEL"), problems)
            or file.log_level,
        )
        resources = tuple(
            replace(e, name=full_name(e.name, domain), api=e.api or api) for e in entries
        )
        here = tuple(resource for resource in resources if self._is_here(resource, problems))
        _check_names(here, problems)
        _check_counts(here, problems)
        _check_apis(resources, domain, problems)
        if not resources and not problems.errors:
            problems.error(
                Location(str(self.file), 1) if self.file else Location("configuration"),
                "no devices are configured",
                f"pass --config FILE with a list called devices, or --device '{_EXAMPLE}'; "
                "`nodeplug scan --suggest` writes a configuration for this machine",
            )
        offered = {resource.name for resource in here}
        elsewhere = tuple(resource for resource in resources if resource.name not in offered)
        return Config(domain, options, here, problems.check(), elsewhere, for_the_chart)

    def _is_here(self, resource: ResourceEntry, problems: ConfigProblems) -> bool:
        if not resource.nodes:
            return True
        if not (node := self.node_name or self.environ.get("NODE_NAME")):
            cause = f"{resource.name} is for some nodes only, and this node's name is unknown"
            problems.error(resource.place, cause, "pass --node-name, or set NODE_NAME")
            return False
        return any(globs.matches(pattern.lower(), node.lower()) for pattern in resource.nodes)

    def _file(self, data: bytes, problems: ConfigProblems) -> tuple[File, tuple[str, ...]]:
        """The file's settings, and the chart's keys in it."""
        if not self.file or not (node := _parse(data, str(self.file), self.file.suffix, problems)):
            return File(), ()
        for_the_chart: tuple[str, ...] = ()
        if isinstance(node, Pairs):
            for_the_chart = tuple(key.text for key, _ in node.pairs if key.text in CHART_KEYS)
            pairs = [pair for pair in node.pairs if pair[0].text not in CHART_KEYS]
            if self.devices and _lists_devices(node):
                cause = "the file's devices are ignored, because --device replaces them"
                problems.warn(node.place, cause, "keep all devices in one place")
                pairs = [pair for pair in pairs if not _is_device_key(pair[0])]
            node = replace(node, pairs=pairs)
        file = read(SectionReader(File), node, "the configuration", problems)
        return file or File(), for_the_chart

    def _flags(self, problems: ConfigProblems) -> Sequence[ResourceEntry]:
        entries: list[ResourceEntry] = []
        for number, text in enumerate(self.devices, 1):
            source = f"--device #{number}" if len(self.devices) > 1 else "--device"
            if node := _parse(os.fsencode(text), source, "", problems):
                entries += read(RESOURCES, node, "--device", problems) or ()
        return entries


def find_file(*, skip_unrelated: bool) -> Path | None:
    """The file that generic-device-plugin reads when it is given none."""
    for path in (directory / name for directory in SEARCHED for name in _NAMES):
        if os.path.isfile(path) and not (skip_unrelated and _is_unrelated(path)):
            return path.absolute()
    return None


def _is_unrelated(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            node = parse(file.read(MAX_BYTES + 1), str(path), path.suffix)
    except (OSError, ConfigProblem):
        return True
    return not (isinstance(node, Pairs) and _lists_devices(node))


def _lists_devices(node: Pairs) -> bool:
    return any(_is_device_key(key) for key, _ in node.pairs)


def _is_device_key(key: Scalar) -> bool:
    return key.text.lower() in ("devices", "device")


def _parse(data: bytes, source: str, suffix: str, problems: ConfigProblems) -> Node | None:
    try:
        return parse(data, source, suffix)
    except ConfigProblem as problem:
        problems.errors.append(problem)
        return None


def _given(kind: Reader, source: str, text: str | None, problems: ConfigProblems) -> Any:
    return read(kind, Scalar(Location(source), text), "the value", problems) if text else None


def _check_names(resources: Sequence[ResourceEntry], problems: ConfigProblems) -> None:
    first: dict[str, ResourceEntry] = {}
    for resource in resources:
        if (other := first.setdefault(resource.name, resource)) is not resource:
            cause = f"{resource.name} is already defined at {other.place}"
            fix = "put the groups of both under one name"
            fix += ", or keep their nodes apart" if resource.nodes or other.nodes else ""
            problems.error(resource.place, cause, fix)


def _check_counts(resources: Sequence[ResourceEntry], problems: ConfigProblems) -> None:
    total = 0
    for resource in resources:
        if (total := total + sum(group.count for group in resource.groups)) > MAX_NODE_DEVICES:
            cause = f"with {resource.name}, a node's counts come to more than {MAX_NODE_DEVICES:,}"
            problems.error(resource.place, cause, "lower them")
            return


def _check_apis(resources: Sequence[ResourceEntry], domain: str, problems: ConfigProblems) -> None:
    for resource in resources:
        if resource.api == "dra" and len(domain) > 63:
            cause = "under DRA the domain names the driver, which may have 63 characters"
            problems.error(resource.place, cause, "shorten the domain")
        if resource.api == "dra" and len(resource.name.removeprefix(f"{domain}/")) > 64:
            cause = "under DRA the name is an attribute, which may have 64 characters"
            problems.error(resource.place, cause, "shorten it, or leave its domain out")
        for placement in resource.placements():
            if placement.sets_owner and resource.api != "dra" and resource.complete:
                cause = "the device plugin API cannot set uid, gid or mode"
                problems.error(placement.place, cause, "set 'api: dra', or remove them")


class LiveConfig:
    """Raises ConfigError if the first configuration is bad. A later bad one is only logged.

    file: what to watch; None without a file, and for a pipe, which can be read only once.
    in_use: false while the file is unreadable or invalid, or has a change that needs a restart.
    """

    def __init__(self, sources: Sources, look_again: Callable[[], None]) -> None:
        self._sources = sources
        self._look_again = look_again
        self._seen: bytes | str = (data := sources.read_file())  # text is why it is unreadable
        self._judged: bytes | str = data
        self._seen_since = 0.0
        self._timer: threading.Timer | None = None
        self.current: Config = sources.load(data)
        self.file = sources.file.absolute() if sources.file and sources.file.is_file() else None
        self.in_use = True

    def reload(self) -> Config:
        """Take up the file if it has changed and then stayed the same for a moment."""
        if not self.file:
            return self.current
        if (content := self._read()) != self._seen:
            self._seen, self._seen_since = content, time.monotonic()
        if content == self._judged:
            return self.current
        if (wait := self._seen_since + SETTLE_SECONDS - time.monotonic()) > 0:
            self._look_again_in(wait)
            return self.current
        self._judged = content
        problem = content if isinstance(content, str) else self._adopt(content)
        if problem:
            log.error("the last good configuration stays in use: %s", problem)
            self.in_use = False
        return self.current

    def _read(self) -> bytes | str:
        try:
            return self._sources.read_file()
        except ConfigError as error:
            return str(error)

    def _look_again_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, self._look_again)
        self._timer.daemon = True
        self._timer.start()

    def _adopt(self, data: bytes) -> str:
        """Why the configuration is refused, if it is."""
        running = self.current
        try:
            asked = self._sources.load(data)
            config = replace(self._sources, domain=running.domain).load(data)
        except ConfigError as error:
            return str(error)
        log.info("reloaded %s", self.file)
        self.in_use = (asked.domain, asked.options) == (running.domain, running.options)
        if not self.in_use:
            log.warning("domain, plugin-directory, listen and log-level change only at a restart")
        self.current = replace(config, options=running.options)
        return ""
