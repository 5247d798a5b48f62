"""Letting a running kernel do the work of those that would run straight after it.

These *followers* stay operations of their own, so they are ordered, recorded and cancelled as ever.
They only start early, and end together with their leader.

Invariants:
- A follower waits for nothing but its leader and earlier followers, and is all that the one before
  it would free. So no other work that has been pushed is kept waiting for a later one's sake.
- No element that a follower touches has failed, and so none can, until the leader ends.
- Both functions are called under the engine's lock, by the leader's worker.
"""

from __future__ import annotations

from collections.abc import Callable

from ndflow.engine._operation import JOIN, KERNEL, RUNNING, UNAFFECTED, WAITING, Operation


def find_followers(leader: Operation, admits: Callable[[Operation], bool]) -> list[Operation]:
    """Return those that could follow, in order, up to the first that it does not admit."""
    line = [leader]
    blockers_left: dict[Operation, int] = {}
    while len(freed := _freed_by(line[-1], blockers_left)) == 1:
        if not (_may_follow(leader, freed[0]) and admits(freed[0])):
            break
        line += freed
    return line[1:]


def start_followers(leader: Operation, followers: list[Operation]) -> bool:
    """Start all that were found, or none if a cancellation has come since."""
    if not all(follower.fate == UNAFFECTED for follower in followers):
        return False
    for follower in followers:
        follower.state = RUNNING
    leader.followers = followers
    return True


def _freed_by(operation: Operation, blockers_left: dict[Operation, int]) -> list[Operation]:
    """Count an operation as ended, and return what would then be ready, beyond any joins."""
    ended = [operation]
    freed: list[Operation] = []
    for earlier in ended:
        for later in earlier.successors:
            left = blockers_left[later] = blockers_left.get(later, len(later.blockers)) - 1
            if not left:
                (ended if later.role == JOIN else freed).append(later)
    return freed


def _may_follow(leader: Operation, operation: Operation) -> bool:
    return (
        (operation.role, operation.state, operation.fate) == (KERNEL, WAITING, UNAFFECTED)
        and operation.device is leader.device
        and operation.scope is leader.scope
        and operation.event is None  # A trace shows when each kernel ran.
        and not operation.is_stopped()
        and not any(access.variable.stains for access in (*operation.reads, *operation.writes))
    )
