"""Where to look next for the global minimum of a function of one variable, from its samples.

Between two neighbouring samples the function is taken to be the cubic through the nearest four,
give or take a multiple of the next term of the series. The gap in which it could be lowest is
sampled next. That closes in on a smooth minimum faster than parabolas do, and also looks into
kinks, the edges of plateaus and rival minima, until none of them can matter.

Each row is one function. Its `places` are sorted, and unused columns come last and are NaN.
"""

from typing import NamedTuple

import numpy as np

from rfjax.numerics.arrays import Array, namespace

TOLERANCE = 2e-8  # on what could still be gained; relative, for values below 1
NOISE = 1e-12  # relative differences below this are ties
CAUTION = 3.0  # the multiple of the next term


class Advice(NamedTuple):
    """The place to sample next, which is NaN if none is worth it, and the best place so far."""

    sample: Array
    best: Array


def _fill(first: Array, second: Array) -> Array:
    return namespace(first, second).where(first == first, first, second)


def _lowest(rise: Array, left: Array, right: Array) -> tuple[Array, Array]:
    """The t in [0, 1] where rise·t − t(1 − t)((1 − t)·left + t·right) dips, and its value there."""
    xp = namespace(rise, left, right)
    linear, square, cube = rise - left, 2 * left - right, right - left
    root = xp.sqrt(square**2 - 3 * cube * linear)
    t = xp.where(square > 0, -linear / (square + root), (root - square) / (3 * cube))
    inside = (t > 0) & (t < 1)
    return t, xp.where(inside, t * (linear + t * (square + t * cube)), xp.inf)


def advise(places: Array, values: Array) -> Advice:
    """Judge rows of at least five samples. A value that is not finite counts as a bad one."""
    xp = namespace(places, values)
    rows, gaps = np.arange(len(places)), places.shape[1] - 1
    usable = xp.isfinite(values) & (places == places)
    least = xp.where(usable, values, xp.inf).min(1, keepdims=True)
    worst = xp.where(usable, values, -xp.inf).max(1, keepdims=True)
    excess = xp.where(usable, values, worst) - least

    # Divided differences of each order. Column i + 3 of a table starts at sample i.
    blank = np.full((len(places), 3), np.nan)
    x, tables = xp.hstack([blank, places, blank]), [xp.hstack([blank, excess, blank])]
    for order in range(1, 5):
        tables.append(xp.diff(tables[-1]) / (x[:, order:] - x[:, :-order]))

    def at(table: Array, shift: int) -> Array:
        return table[:, 3 + shift : 3 + shift + gaps]

    # Over a gap the function is its chord less (x − start)(end − x)·bend(x). The bend is known
    # at the two nearest other samples, which are both on one side where the row ends.
    start, end, width = at(x, 0), at(x, 1), at(x, 1) - at(x, 0)
    near = _fill(at(x, -1), at(x, 2))
    far = _fill(at(x, 2) + 0 * at(x, -1), _fill(at(x, 3), at(x, -2)))
    bend = _fill(at(tables[2], -1), at(tables[2], 0))
    twist = _fill(at(tables[3], -1), _fill(at(tables[3], 0), at(tables[3], -2)))
    fourth = xp.abs(tables[4])
    fourth = _fill(xp.fmax(at(fourth, -2), at(fourth, -1)), _fill(at(fourth, 0), at(fourth, -3)))
    fourth = xp.maximum(fourth, 0.01 * xp.abs(bend))  # one difference may vanish by chance
    bends = [(bend + twist * (side - near)) * width**2 for side in (start, end)]
    doubts = [CAUTION * fourth * xp.abs((s - near) * (s - far)) * width**2 for s in (start, end)]

    # A rival minimum may be narrower than its samples show, so its gaps get the benefit of more.
    level, rise = excess[:, :-1], xp.diff(excess)
    before, here, after = tables[0][:, 2:-4], excess, tables[0][:, 4:-2]
    turns = (here > 0) & (here < before) & (here <= after)
    # So do those at a kink, which shows as a bend far beyond the function's whole range.
    wary = turns[:, :-1] | turns[:, 1:] | (bend > 100 * (worst - least))
    doubts = [doubt + CAUTION * wary * xp.abs(b) for doubt, b in zip(doubts, bends, strict=True)]

    t, likely = _lowest(rise, *bends)
    bold, possible = _lowest(rise, bends[0] + doubts[0], bends[1] + doubts[1])
    likely, possible = (_fill(level + dip, xp.inf) for dip in (likely, possible))
    possible = xp.where(width > 1e-9, possible, xp.inf)

    least = least[:, 0]
    # Of equal values an end of the row is the plainest answer.
    tied = usable & (excess <= NOISE * least[:, None])
    last = xp.maximum((places == places).sum(1) - 1, 0)
    best = xp.where(tied[:, 0], 0, xp.where(tied[rows, last], last, xp.argmin(excess + ~usable, 1)))
    # At a shallow minimum, or near an end, the tolerance shrinks so that the place too has its
    # digits. That is a nicety, and is given up where the function is too flat for it.
    room = xp.minimum(places[rows, best], places[rows, last] - places[rows, best])
    tolerance = TOLERANCE * xp.minimum(least, 1.0)
    finer = xp.fmin(tolerance, 2e-6 * tables[2][rows, best + 2]) * xp.minimum(room, 1.0) ** 2
    tolerance = xp.where(last < 30, finer, tolerance) + 10 * NOISE * least

    chosen, doubted = xp.argmin(likely, 1), xp.argmin(possible, 1)
    gain, hope = -likely[rows, chosen], -possible[rows, doubted]
    vertex = (start + width * t)[rows, chosen]
    # A sample at the model's own minimum settles most, unless nearly all the hope is in the doubt.
    explore = (start + width * xp.clip(bold, 0.02, 0.98))[rows, doubted]
    sample = xp.where(gain > 0.01 * hope, vertex, explore)
    # Samples that creep up on the minimum from one side leave the far one stale. Step past it.
    anchor = places[rows, best]
    step, side = sample - anchor, xp.where(sample > anchor, 1, -1)
    ahead, behind = (xp.abs(x[rows, best + 3 + shift] - anchor) for shift in (side, -side))
    creeping = (ahead > 6 * behind) & (xp.abs(step) > 0.1 * behind) & (5 * xp.abs(step) < ahead)
    sample = xp.where(creeping, anchor + 2.5 * step, sample)

    settled = ~(hope > tolerance) | (least == 0)
    polish = settled & (gain > NOISE * least) & (gain < tolerance)
    return Advice(xp.where(settled, xp.nan, sample), xp.where(polish, vertex, places[rows, best]))
