"""Train a character-level LSTM on a text file, and write new text with it.

The network runs over each batch with `foreach`, and one compiled function takes the gradient and
updates the weights. Sampling is one `while_loop`, which goes on to the end of a word.

Data: any UTF-8 text file. A few hundred kilobytes of prose or code work well.

Expect a progress bar with the loss in nats per character, the loss on the last tenth of the text,
which is held out, and then a sample.
"""

from __future__ import annotations

import argparse
import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import ndflow as nd

Weights = dict[str, nd.NDArray]
State = tuple[nd.NDArray, nd.NDArray]  # the hidden and the cell values

EMBEDDING = 32
LONGEST_WORD = 30
LARGEST_NORM = 1.0
DECAYS = 0.9, 0.999
BAR_WIDTH = 30


def initial_weights(generator: np.random.Generator, symbols: int, hidden: int) -> dict[str, Any]:
    """The gates' columns are in the order input, forget, output, candidate."""

    def uniform(*shape: int) -> Any:
        return generator.uniform(-1, 1, shape) / math.sqrt(hidden)

    return {
        "embedding": generator.normal(size=(symbols, EMBEDDING)),
        "input": uniform(EMBEDDING, 4 * hidden),
        "recurrent": uniform(hidden, 4 * hidden),
        "bias": uniform(4 * hidden),
        "output": uniform(hidden, symbols),
        "output_bias": uniform(symbols),
    }


def empty_state(weights: Weights, batch: int) -> State:
    shape, dtype = (batch, len(weights["recurrent"])), weights["recurrent"].dtype
    return nd.zeros(shape, dtype), nd.zeros(shape, dtype)


def embed(weights: Weights, codes: nd.NDArray) -> nd.NDArray:
    """Return what each character adds to the gates."""
    return weights["embedding"][codes] @ weights["input"] + weights["bias"]


def advance(weights: Weights, embedded: nd.NDArray, state: State) -> State:
    hidden, cell = state
    size = len(weights["recurrent"])
    sums = embedded + hidden @ weights["recurrent"]
    gates, candidate = nd.nn.sigmoid(sums[:, : 3 * size]), nd.tanh(sums[:, 3 * size :])
    cell = gates[:, :size] * candidate + gates[:, size : 2 * size] * cell
    return gates[:, 2 * size :] * nd.tanh(cell), cell


def predict(weights: Weights, hidden: nd.NDArray) -> nd.NDArray:
    return hidden @ weights["output"] + weights["output_bias"]


def mean_loss(weights: Weights, windows: nd.NDArray) -> nd.NDArray:
    """Return the cross-entropy of each character given those before it. Time is the first axis."""

    def step(embedded: nd.NDArray, state: State) -> tuple[nd.NDArray, State]:
        state = advance(weights, embedded, state)
        return state[0], state

    start = empty_state(weights, windows.shape[1])
    hiddens, _ = nd.foreach(step, embed(weights, windows[:-1]), start)
    targets = windows[1:].reshape(-1)
    scores = nd.nn.log_softmax(predict(weights, hiddens.reshape(len(targets), -1)))
    return -scores[nd.arange(len(targets)), targets].mean()


def make_trainer(weights: Weights, rate: float) -> Any:
    """Return a function that takes one step of Adam on a batch, in place, and gives its loss."""
    moments = {name: (nd.zeros_like(w), nd.zeros_like(w)) for name, w in weights.items()}
    count = nd.zeros((), weights["bias"].dtype)

    @nd.compile
    def train(windows: nd.NDArray) -> nd.NDArray:
        loss, gradients = nd.value_and_grad(mean_loss)(weights, windows)
        norm = nd.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
        clipping = LARGEST_NORM / nd.maximum(norm, LARGEST_NORM)
        count[...] += 1
        first_share, second_share = (1 - decay**count for decay in DECAYS)
        for name, (first, second) in moments.items():
            gradient = gradients[name] * clipping
            first += (1 - DECAYS[0]) * (gradient - first)
            second += (1 - DECAYS[1]) * (gradient**2 - second)
            weights[name] -= rate * (first / first_share) / (nd.sqrt(second / second_share) + 1e-8)
        return loss

    return train


def sample(weights: Weights, alphabet: str, length: int, temperature: float) -> str:
    """Draw at least `length` characters, and stop at the next space."""
    is_space = nd.array([character.isspace() for character in alphabet])

    def goes_on(count: nd.NDArray, code: nd.NDArray, state: State) -> nd.NDArray:
        return (count < length) | ~is_space[code]

    def step(count: nd.NDArray, code: nd.NDArray, state: State) -> Any:
        state = advance(weights, embed(weights, code), state)
        # With Gumbel noise, the greatest score is a draw from the softmax.
        noise = -nd.log(-nd.log(nd.random.random(len(alphabet))))
        code = (predict(weights, state[0]) + temperature * noise).argmax(-1)
        return code[0], (count + 1, code, state)

    start = 0, nd.array([max(alphabet.find("\n"), 0)]), empty_state(weights, 1)
    codes, _ = nd.while_loop(goes_on, step, start, max_iterations=length + LONGEST_WORD)
    return "".join(alphabet[code] for code in codes.tolist())


def choose_windows(generator: np.random.Generator, codes: Any, length: int, batch: int) -> Any:
    starts = generator.integers(len(codes) - length, size=batch)
    return codes[np.arange(length + 1)[:, None] + starts]


def load_text(path: Path, length: int) -> tuple[str, Any]:
    """Return a text's alphabet and its codes, or raise ValueError to say why it is unusable."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(error.strerror) from None
    except UnicodeDecodeError as error:
        raise ValueError(f"not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    if len(text) < (least := 10 * (length + 1)):
        raise ValueError(f"{len(text):,} characters are too few; --length {length} needs {least:,}")
    points, codes = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    return "".join(map(chr, points)), codes


def show_progress(done: int, total: int, loss: float, seconds: float) -> None:
    """Redraw the bar on a terminal. A log gets a line for each tenth."""
    bar = "#" * (BAR_WIDTH * done // total)
    line = f"[{bar:{BAR_WIDTH}}] step {done:,} of {total:,}, loss {loss:.3f}, {seconds:.0f} s"
    if sys.stdout.isatty():
        print(f"\r{line} ", end="\n" if done == total else "", flush=True)
    elif 10 * done // total > 10 * (done - 1) // total:
        print(line, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a character-level LSTM on a text file.")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    options = [
        ("steps", 1000, "updates of the weights"),
        ("hidden", 128, "hidden units"),
        ("batch", 32, "windows in a batch"),
        ("length", 48, "characters in a window"),
        ("rate", 0.01, "Adam's learning rate"),
        ("sample", 400, "characters to write"),
        ("temperature", 0.7, "lower is more cautious"),
    ]
    for name, default, meaning in options:
        parser.add_argument(
            f"--{name}", type=type(default), default=default, help=f"{meaning}; default {default}"
        )
    arguments = parser.parse_args()
    for name, *_ in options:
        if not 0 < getattr(arguments, name) < math.inf:
            parser.error(f"--{name} must be a positive number")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    try:
        alphabet, codes = load_text(arguments.text, arguments.length)
    except ValueError as error:
        sys.exit(f"train_lstm: {arguments.text}: {error}")
    training, held_out = np.split(codes, [len(codes) - len(codes) // 10])
    generator = np.random.default_rng(0)
    nd.random.seed(0)
    hosts = initial_weights(generator, len(alphabet), arguments.hidden)
    weights = {name: nd.array(host, np.float32) for name, host in hosts.items()}
    count = sum(host.size for host in hosts.values())
    print(f"{len(codes):,} characters of {len(alphabet)} kinds; {count:,} weights")

    train, began = make_trainer(weights, arguments.rate), time.perf_counter()
    losses = []
    for step in range(1, arguments.steps + 1):
        windows = choose_windows(generator, training, arguments.length, arguments.batch)
        losses.append(float(train(nd.array(windows))))
        if not math.isfinite(losses[-1]):
            sys.exit(f"\ntrain_lstm: the loss is {losses[-1]} at step {step}; lower --rate")
        show_progress(step, arguments.steps, np.mean(losses[-20:]), time.perf_counter() - began)

    windows = choose_windows(generator, held_out, arguments.length, 256)
    print(f"Held-out loss: {float(mean_loss(weights, nd.array(windows))):.3f}\n")
    text = sample(weights, alphabet, arguments.sample, arguments.temperature)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("\ntrain_lstm: interrupted")
