"""Allocation against load, as an SVG."""

import math
from collections.abc import Iterator, Mapping
from html import escape

Curve = Mapping[int, float]

_WIDTH, _HEIGHT, _LEFT, _TOP, _RIGHT, _BOTTOM = 720, 400, 56, 20, 150, 48
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")


def _ticks(low: float, high: float) -> range:
    step = next((each for each in (1, 2, 5, 10, 20, 50) if high - low <= 8 * each), 200)
    return range(math.floor(low / step) * step, math.ceil(high / step) * step + 1, step)


def draw(curves: Mapping[str, Curve]) -> str:
    """It begins a little before the first policy falls behind, which is where they differ."""
    points = [point for curve in curves.values() for point in curve.items()]
    last = max((load for load, _ in points), default=1)
    behind = min((load for load, allocated in points if allocated < load - 1), default=0)
    across = _ticks(max(0, min(behind - 5, last - 10)), max(last, 1))
    shown = [allocated for load, allocated in points if load >= across[0]] or [0]
    up = _ticks(min(shown), max(max(shown), min(shown) + 1))

    def x(load: float) -> float:
        part = (load - across[0]) / (across[-1] - across[0])
        return round(_LEFT + part * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(allocated: float) -> float:
        part = (allocated - up[0]) / (up[-1] - up[0])
        return round(_HEIGHT - _BOTTOM - part * (_HEIGHT - _TOP - _BOTTOM), 1)

    def elements() -> Iterator[str]:
        yield '<rect width="100%" height="100%" fill="#fff"/>'
        for tick in up:
            yield f'<path d="M{_LEFT} {y(tick)}H{x(across[-1])}" stroke="#ddd"/>'
            yield _text(_LEFT - 8, y(tick) + 4, f"{tick}%", 'text-anchor="end"')
        for tick in across:
            yield _text(x(tick), y(up[0]) + 18, f"{tick}%", 'text-anchor="middle"')
        yield _text(
            x(sum(across) / len(across)), _HEIGHT - 8, "GPUs asked for", 'text-anchor="middle"'
        )
        yield _text(
            -_HEIGHT / 2 + 20, 14, "GPUs allocated", 'text-anchor="middle" transform="rotate(-90)"'
        )
        label_y = 0.0
        ends = {name: curve[max(curve)] for name, curve in curves.items() if curve}
        for number, name in enumerate(sorted(ends, key=ends.__getitem__, reverse=True)):
            colour = _COLOURS[number % len(_COLOURS)]
            line = " ".join(
                f"{x(at)},{y(got)}" for at, got in curves[name].items() if at >= across[0]
            )
            yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>'
            label_y = max(y(ends[name]) + 4, label_y + 15)
            yield _text(x(last) + 8, label_y, f"{name} {ends[name]:.1f}%", f'fill="{colour}"')

    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *elements(), "</svg>\n"])


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
