"""Random arrays, with the signatures of `numpy.random` but streams of their own.

After `seed`, the same calls in the same order give the same values, whatever the number of
workers. Inside a loop, a call draws anew at each step.
"""

from ndflow._functions.distributions import (
    Generator,
    beta,
    binomial,
    chisquare,
    choice,
    default_rng,
    exponential,
    gamma,
    lognormal,
    multivariate_normal,
    poisson,
    shuffle,
)
from ndflow._functions.random import (
    normal,
    permutation,
    rand,
    randint,
    randn,
    random,
    seed,
    standard_normal,
    uniform,
)

__all__ = [
    "Generator",
    "beta",
    "binomial",
    "chisquare",
    "choice",
    "default_rng",
    "exponential",
    "gamma",
    "lognormal",
    "multivariate_normal",
    "normal",
    "permutation",
    "poisson",
    "rand",
    "randint",
    "randn",
    "random",
    "seed",
    "shuffle",
    "standard_normal",
    "uniform",
]
