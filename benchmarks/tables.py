"""Samples, and how they are printed."""

import statistics
import time
from contextlib import contextmanager


class Samples(list):
    """Durations in seconds."""

    @contextmanager
    def timing(self):
        began = time.perf_counter()
        yield
        self.append(time.perf_counter() - began)

    @property
    def median(self):
        return statistics.median(self)


def duration(seconds):
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.3g} ms"


def mebibytes(size):
    return f"{size / 2**20:.1f} MiB"


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join([f"### {title}", "", *(f"| {' | '.join(map(str, row))} |" for row in lines)])


def latency_table(title, samples, *, base):
    """A row for each contender's Samples, with its median as a multiple of that of `base`."""

    def row(name, own):
        ratio = own.median / samples[base].median
        times = f"{ratio:,.0f}x" if ratio >= 100 else f"{ratio:.2f}x"
        slow = sorted(own)[int(0.9 * len(own))]
        return name, duration(own.median), duration(slow), f"{len(own):,}", times

    header = ("Contender", "p50", "p90", "Samples", f"p50 against {base}")
    return table(title, header, [row(name, own) for name, own in samples.items()])
