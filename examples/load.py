"""Starts examples/server.py, and sends it waves of requests that are all in flight at once.

A third of each wave asks for a loop that never ends, and then hangs up or times out. Every other
answer is checked against NumPy's. After each wave the engine must be idle, and memory must be flat.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import trio
from server import DAMPING, PAGES, allow_many_sockets, link_matrix, receive_line

# Column j has the ranks as seen from page j.
EXPECTED = (1 - DAMPING) * np.linalg.inv(np.eye(PAGES) - DAMPING * link_matrix())
# The first waves warm the allocator up. After them, memory may vary by this factor.
WARM_UP_WAVES = 2
FLAT = 1.05


async def send(stream: trio.SocketStream, request: Any) -> None:
    await stream.send_all(json.dumps(request).encode() + b"\n")


async def ask(stream: trio.SocketStream, request: Any) -> Any:
    async with stream:
        await send(stream, request)
        return json.loads(await receive_line(stream))


async def client(number: int, stream: trio.SocketStream, outcomes: Counter[str]) -> None:
    page = number % PAGES
    if number % 6 == 0:
        async with stream:
            await send(stream, {"page": page, "tolerance": 0})
            await trio.sleep(2)
        outcomes["hung up"] += 1
    elif number % 6 == 3:
        reply = await ask(stream, {"page": page, "tolerance": 0, "timeout": 2})
        outcomes["timed out" if reply == {"error": "timed out"} else "wrong"] += 1
    else:
        ranks = (await ask(stream, {"page": page})).get("ranks", np.nan)
        outcomes["right" if np.allclose(ranks, EXPECTED[:, page], 0, 1e-8) else "wrong"] += 1


async def wave(port: int, requests: int) -> tuple[Counter[str], Any]:
    """Return how the requests ended, and the server's statistics once it has ended them too."""
    outcomes: Counter[str] = Counter()
    streams = [await trio.open_tcp_stream("127.0.0.1", port) for _ in range(requests)]
    async with trio.open_nursery() as nursery:
        for number, stream in enumerate(streams):
            nursery.start_soon(client, number, stream, outcomes)
    while True:
        statistics = await ask(await trio.open_tcp_stream("127.0.0.1", port), {})
        if not statistics["in_flight"]:
            return outcomes, statistics
        await trio.sleep(0.05)


async def check(port: int, requests: int, waves: int) -> list[str]:
    """Return what went wrong."""
    faults, memory = [], []
    visits = np.bincount(np.arange(requests) % PAGES, minlength=PAGES)
    for number in range(1, waves + 1):
        start = time.perf_counter()
        with trio.fail_after(120):
            outcomes, statistics = await wave(port, requests)
        memory.append(statistics["resident_bytes"] or np.nan)
        print(
            f"Wave {number}: {', '.join(f'{n} {name}' for name, n in sorted(outcomes.items()))}; "
            f"at most {statistics['most_in_flight']} at once; "
            f"{time.perf_counter() - start:.1f} s; {memory[-1] / 2**20:.1f} MiB",
            flush=True,
        )
        if outcomes["wrong"]:
            faults.append(f"wave {number} had wrong answers")
        if statistics["visits"] != (number * visits).tolist():
            faults.append(f"after wave {number}, the shared counts were wrong")
        if not statistics["engine"].startswith("0 "):
            faults.append(f"after wave {number}, the engine had {statistics['engine']}")
    if waves > WARM_UP_WAVES and memory[-1] > FLAT * memory[WARM_UP_WAVES - 1]:
        faults.append("memory grew")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="in a wave (default 1000)")
    parser.add_argument("--waves", type=int, default=5, help="default 5")
    arguments = parser.parse_args()
    if min(arguments.requests, arguments.waves) < 1:
        parser.error("--requests and --waves must be 1 or more")
    allow_many_sockets()
    command = [sys.executable, Path(__file__).with_name("server.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stdout.readline().rpartition(":")[2])
            faults = trio.run(check, port, arguments.requests, arguments.waves)
        finally:
            server.terminate()
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
