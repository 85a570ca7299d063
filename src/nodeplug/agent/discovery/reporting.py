"""Logging what a scan found that needs the operator."""

import logging
from collections.abc import Mapping

from nodeplug.agent.config.sources import Config
from nodeplug.agent.discovery.explain import explain
from nodeplug.agent.discovery.scan import ResourceScan
from nodeplug.agent.discovery.units import Host

log = logging.getLogger(__name__)


class Reporter:
    """Says each thing once for as long as it lasts."""

    def __init__(self) -> None:
        self._explained: object = None
        self._said: set[tuple[int, str, str]] = set()

    def report(self, offers: Mapping[str, ResourceScan], host: Host, config: Config) -> None:
        outline = [(o.resource, o.notes, bool(o.units)) for o in offers.values()]
        uses_cdi = any(group.cdi for o in offers.values() for group in o.resource.groups)
        specs = host.specs.errors if uses_cdi else []
        if (state := (outline, host.buses, specs, config)) == self._explained:
            return
        self._explained = state
        lines = [(logging.WARNING, "", warning) for warning in config.warnings]
        if keys := ", ".join(config.for_the_chart):
            lines.append((logging.INFO, "", f"only the chart reads these keys: {keys}"))
        for name, offer in offers.items():
            lines += [(logging.WARNING, name, note) for note in offer.notes]
            for e in explain(offer.resource, host):
                if e.warning:
                    lines.append((logging.WARNING, name, f"{e.place}: {e.warning}"))
                elif e.reason and not offer.units:
                    lines.append((logging.INFO, name, f"no match for {e.selector}: {e.reason}"))
        for level, name, message in lines:
            if (level, name, message) not in self._said:
                log.log(level, "%s", message, extra={"resource": name} if name else {})
        self._said = set(lines)
