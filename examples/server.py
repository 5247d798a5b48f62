"""A trio server, on loopback, that ranks the pages of one shared graph for each client.

A client sends a line of JSON, such as {"page": 3, "tolerance": 1e-9, "timeout": 5}, and gets one
back. If it hangs up or times out, its loop stops, and the other requests go on. An empty object
asks for the server's statistics. examples/load.py puts this server under load.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import trio

import ndflow as nd

PAGES = 128
DAMPING = 0.5
LONGEST_LINE = 1024


def link_matrix() -> Any:
    """Return a made-up web: column j has the chances of going from page j to each other."""
    links = (np.random.default_rng(0).random((PAGES, PAGES)) < 0.05) + np.eye(PAGES)
    return links / links.sum(0)


class Service:
    def __init__(self) -> None:
        self.links = nd.array(DAMPING * link_matrix())
        self.visits = nd.zeros(PAGES, nd.int64)
        self.in_flight = self.most_in_flight = 0

    def rank(self, page: int, tolerance: float) -> nd.NDArray:
        """Return the ranks as seen from one page. The loop runs later, on a worker."""
        restart = nd.zeros(PAGES)
        restart[page] = 1 - DAMPING

        def step(ranks: nd.NDArray, change: nd.NDArray) -> Any:
            following = self.links @ ranks + restart
            return None, (following, abs(following - ranks).sum())

        _, (ranks, _) = nd.while_loop(
            lambda ranks, change: change >= tolerance, step, (restart, math.inf)
        )
        return ranks

    async def answer(self, page: int, tolerance: float = 1e-9, timeout: float = 60) -> Any:
        if type(page) is not int or not 0 <= page < PAGES:
            raise ValueError(f"page must be a whole number from 0 to {PAGES - 1}")
        with trio.move_on_after(timeout):
            async with nd.scope():  # However this block ends, its work ends with it.
                self.visits[page, ...] += 1  # But shared state is never left half updated.
                await nd.throttle()
                return {"ranks": (await self.rank(page, float(tolerance))).tolist()}
        return {"error": "timed out"}

    async def statistics(self) -> Any:
        return {
            "visits": (await self.visits).tolist(),
            "in_flight": self.in_flight - 1,
            "most_in_flight": self.most_in_flight,
            "engine": nd.engine.dump(),
            "resident_bytes": resident_bytes(),
        }

    async def reply(self, line: bytes) -> Any:
        try:
            request = json.loads(line)
            return await (self.statistics() if request == {} else self.answer(**request))
        except Exception as error:  # One request must not end the others.
            return {"error": str(error)}

    async def serve(self, stream: trio.SocketStream) -> None:
        with suppress(trio.BrokenResourceError):
            line = await receive_line(stream, LONGEST_LINE)
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
            reply = None
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(cancel_on_hang_up, stream, nursery.cancel_scope)
                    reply = await self.reply(line)
                    nursery.cancel_scope.cancel()
            finally:
                self.in_flight -= 1
            if reply is not None:
                await stream.send_all(json.dumps(reply).encode() + b"\n")


async def receive_line(stream: trio.SocketStream, longest: float = math.inf) -> bytes:
    line = b""
    while b"\n" not in line and len(line) < longest and (data := await stream.receive_some()):
        line += data
    return line


async def cancel_on_hang_up(stream: trio.SocketStream, scope: trio.CancelScope) -> None:
    with suppress(trio.BrokenResourceError):
        async for _ in stream:
            pass
    scope.cancel()


def resident_bytes() -> int | None:
    """Return the memory of this process, where the system tells it."""
    with suppress(OSError):
        return 1024 * int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0])
    return None


def allow_many_sockets() -> None:
    with suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10_000)), hard))


async def run(port: int) -> None:
    serve = partial(trio.serve_tcp, Service().serve, port, host="127.0.0.1")
    async with trio.open_nursery() as nursery:
        (listener,) = await nursery.start(serve)
        print(f"Listening on 127.0.0.1:{listener.socket.getsockname()[1]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="default: any that is free")
    port = parser.parse_args().port
    if not 0 <= port < 2**16:
        parser.error("--port must be from 0 to 65535")
    allow_many_sockets()
    try:
        trio.run(run, port)
    except* KeyboardInterrupt:
        pass
    except* OSError as errors:
        sys.exit(f"cannot serve on port {port}: {errors.exceptions[0]}")


if __name__ == "__main__":
    main()
