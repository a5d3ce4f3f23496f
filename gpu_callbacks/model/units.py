"""Figures as people read them. A limit such as 9.95 is where rounding would add a digit."""

MIB = 2**20  # bytes


def duration(seconds: float) -> str:
    if 0 < seconds < 0.9995:
        return millis(1000 * seconds).replace(" ", "")
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def millis(ms: float) -> str:
    if ms >= 1000:
        return f"{ms / 1000:.1f} s"
    return f"{ms:.0f} ms" if ms >= 10 else f"{ms:.2g} ms"


def memory(mib: float) -> str:
    if mib >= 1024:
        return f"{mib / 1024:.1f} GiB"
    return f"{mib:.0f} MiB" if mib >= 10 else f"{mib:.2g} MiB"


def percent(value: float) -> str:
    """A share that is small but not nothing never reads as 0%."""
    return f"{value:.1g}%" if 0.001 < value < 0.95 else f"{value:.0f}%"


def times(speedup: float) -> str:
    return f"{speedup:.2f}×" if speedup < 1.3 else f"{speedup:.1f}×"


def count(number: float, noun: str) -> str:
    figure = f"{number:,g}" if number % 1 else f"{number:,.0f}"
    return f"{figure} {noun}" if number == 1 else f"{figure} {noun}s"
