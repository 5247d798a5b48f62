"""`ndflow stress`: seeded random programs, checked against a serial model and for their order.

A round takes one seed. `writer` turns it into source text, which runs once on the NumPy `model`
under the `oracle`, and then on ndflow under several `actors` at once, who also race on `commons`.
`timeline` and `leaks` check what the engine did meanwhile. The `supervisor` deals the seeds of
`rounds` to processes, in each of which a `runner` plays them under a watchdog.
"""


class StressError(AssertionError):
    """The engine broke one of its promises."""
