"""Line charts as SVG text. A long curve is downsampled to about a thousand points, and keeps its spikes."""

import math
from html import escape

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#ca8a04", "#db2777", "#0891b2", "#64748b")
_WIDTH, _HEIGHT, _LEFT, _MARGIN, _BINS = 380, 190, 54, 22, 500

Curve = list[tuple[int, float]]


def _downsample(curve: Curve) -> Curve:
    size = -(-len(curve) // _BINS)
    bins = (curve[start : start + size] for start in range(0, len(curve), size))
    extremes = {pick(points, key=lambda point: point[1]) for points in bins for pick in (min, max)}
    return sorted(extremes | {curve[0], curve[-1]})


def _ticks(low: float, high: float, min_step: float = 0.0) -> list[float]:
    rough = max((high - low) / 4, min_step)
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [step * number for number in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _label(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.4g}"


def chart(title: str, curves: list[Curve]) -> str:
    """Return a <figure> with one curve for each run, or nothing if all the curves are empty."""
    finite = ([point for point in curve if abs(point[1]) < 1e300] for curve in curves)
    curves = [_downsample(curve) if curve else [] for curve in finite]
    if not any(curves):
        return ""
    steps, values = zip(*(point for curve in curves for point in curve), strict=True)
    first, last, low, high = min(steps), max(max(steps), min(steps) + 1), min(values), max(values)
    padding = max((high - low) / 20, max(abs(low), abs(high)) / 1000) or 1.0
    low, high = low - padding, high + padding

    def x(step: float) -> str:
        return f"{_LEFT + (step - first) / (last - first) * (_WIDTH - _LEFT - _MARGIN):.1f}"

    def y(value: float) -> str:
        return f"{6 + (high - value) / (high - low) * (_HEIGHT - _MARGIN - 6):.1f}"

    elements = []
    for value in _ticks(low, high):
        elements.append(f'<path class="grid" d="M{_LEFT} {y(value)}H{_WIDTH - _MARGIN}"/>')
        elements.append(f'<text x="{_LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{_label(value)}</text>')
    elements += [
        f'<text x="{x(s)}" y="{_HEIGHT - 4}" text-anchor="middle">{s:,.0f}</text>' for s in _ticks(first, last, 1)
    ]
    for number, curve in enumerate(curves):
        colour = COLOURS[number % len(COLOURS)]
        elements.append(f'<polyline stroke="{colour}" points="{" ".join(f"{x(s)},{y(v)}" for s, v in curve)}"/>')
        for step, value in curve if len(curve) <= 40 else ():
            tooltip = f"<title>step {step}: {_label(value)}</title>"
            elements.append(f'<circle cx="{x(step)}" cy="{y(value)}" r="2.2" fill="{colour}">{tooltip}</circle>')
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(elements)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}</figure>"
