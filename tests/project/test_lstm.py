import importlib.util
import itertools
import re
import sys

import numpy as np
import pytest
from scipy import special

import ndflow as nd
from tests.helpers import ROOT

specification = importlib.util.spec_from_file_location("lstm", ROOT / "examples" / "train_lstm.py")
lstm = importlib.util.module_from_spec(specification)
specification.loader.exec_module(lstm)

HIDDEN, LENGTH, BATCH, RATE = 16, 12, 3, 0.1


def problem():
    """Return weights, and the batches of the first steps."""
    alphabet, codes = lstm.load_text(ROOT / "examples" / "train_lstm.py", LENGTH)
    generator = np.random.default_rng(0)
    weights = lstm.initial_weights(generator, len(alphabet), HIDDEN)
    return weights, [lstm.choose_windows(generator, codes, LENGTH, BATCH) for _ in range(5)]


def ndflow_steps(hosts, batches):
    weights = {name: nd.array(host) for name, host in hosts.items()}
    train = lstm.make_trainer(weights, RATE)
    for windows in map(nd.array, batches):
        gradients = nd.grad(lstm.mean_loss)(weights, windows)
        yield float(train(windows)), {name: g.asnumpy() for name, g in gradients.items()}


def backpropagate(w, windows):
    h = c = np.zeros((BATCH, HIDDEN))
    loss, saved, count = 0, [], windows[1:].size
    for codes, targets in itertools.pairwise(windows):
        sums = w["embedding"][codes] @ w["input"] + h @ w["recurrent"] + w["bias"]
        i, f, o = np.split(special.expit(sums[:, : 3 * HIDDEN]), 3, 1)
        u, before = np.tanh(sums[:, 3 * HIDDEN :]), (h, c)
        c = f * c + i * u
        h = o * np.tanh(c)
        p = special.softmax(h @ w["output"] + w["output_bias"], 1)
        loss -= np.log(p[range(BATCH), targets]).sum() / count
        p[range(BATCH), targets] -= 1
        saved.append((codes, *before, i, f, o, u, np.tanh(c), p / count))
    d, dh, dc = {name: np.zeros_like(x) for name, x in w.items()}, 0, 0
    for codes, h, c, i, f, o, u, t, dscores in reversed(saved):
        d["output"] += (o * t).T @ dscores
        d["output_bias"] += dscores.sum(0)
        dh = dh + dscores @ w["output"].T
        dc = dc + dh * o * (1 - t * t)
        gates = [dc * u * i * (1 - i), dc * c * f * (1 - f), dh * t * o * (1 - o)]
        dsums = np.hstack([*gates, dc * i * (1 - u * u)])
        d["bias"] += dsums.sum(0)
        d["recurrent"] += h.T @ dsums
        d["input"] += w["embedding"][codes].T @ dsums
        np.add.at(d["embedding"], codes, dsums @ w["input"].T)
        dh, dc = dsums @ w["recurrent"].T, dc * f
    return loss, d


def numpy_steps(weights, batches):
    weights, first, second = dict(weights), dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for step, windows in enumerate(batches, start=1):
        loss, gradients = backpropagate(weights, windows)
        yield loss, gradients
        norm = np.linalg.norm(np.concatenate([g.ravel() for g in gradients.values()]))
        for name, gradient in gradients.items():
            gradient = gradient * min(1, lstm.LARGEST_NORM / norm)
            first[name] = 0.9 * first[name] + 0.1 * gradient
            second[name] = 0.999 * second[name] + 0.001 * gradient**2
            spread = np.sqrt(second[name] / (1 - 0.999**step)) + 1e-8
            weights[name] = weights[name] - RATE * first[name] / (1 - 0.9**step) / spread


def pytorch_steps(hosts, batches):
    torch = pytest.importorskip("torch")
    w = {name: torch.tensor(host, requires_grad=True) for name, host in hosts.items()}
    network = torch.nn.LSTM(lstm.EMBEDDING, HIDDEN, dtype=w["bias"].dtype)
    # PyTorch puts the candidate before the output gate.
    order = np.arange(4 * HIDDEN).reshape(4, -1)[[0, 1, 3, 2]].ravel()
    optimiser = torch.optim.Adam(w.values(), RATE)
    for windows in map(torch.tensor, batches):
        optimiser.zero_grad()
        parameters = {
            "weight_ih_l0": w["input"].T[order],
            "weight_hh_l0": w["recurrent"].T[order],
            "bias_ih_l0": w["bias"][order],
            "bias_hh_l0": torch.zeros_like(w["bias"]),
        }
        hiddens, _ = torch.func.functional_call(network, parameters, w["embedding"][windows[:-1]])
        scores = hiddens.flatten(0, 1) @ w["output"] + w["output_bias"]
        loss = torch.nn.functional.cross_entropy(scores, windows[1:].flatten())
        loss.backward()
        yield loss.item(), {name: x.grad.numpy().copy() for name, x in w.items()}
        # Not `clip_grad_norm_`, which adds 1e-6 to the norm.
        norm = torch.nn.utils.get_total_norm([x.grad for x in w.values()])
        for x in w.values():
            x.grad *= min(1, lstm.LARGEST_NORM / norm)
        optimiser.step()


@pytest.mark.parametrize("oracle", [numpy_steps, pytorch_steps])
def test_the_first_steps_match_an_oracle(oracle, monkeypatch):
    monkeypatch.setattr(lstm, "LARGEST_NORM", 0.3)  # Some of these steps are clipped.
    for theirs, ours in zip(oracle(*problem()), ndflow_steps(*problem()), strict=True):
        assert ours[0] == pytest.approx(theirs[0], rel=1e-11)
        for name, gradient in theirs[1].items():
            np.testing.assert_allclose(ours[1][name], gradient, 0, 1e-11, err_msg=name, strict=True)


def run(monkeypatch, path, *arguments):
    monkeypatch.setattr(sys, "argv", ["train_lstm.py", str(path), *arguments])
    lstm.main()


def test_it_learns_a_text_and_stops_its_sample_after_a_word(monkeypatch, tmp_path, capsys):
    path = tmp_path / "text.txt"
    path.write_bytes(("the café is open\r\n" * 40).encode("utf-8-sig"))
    options = "--steps 60 --hidden 24 --length 20 --batch 8 --rate 0.03 --temperature 0.1"
    run(monkeypatch, path, *options.split(), "--sample", "23")
    report, sample = capsys.readouterr().out.split("\n\n", 1)
    assert report.startswith("680 characters of 14 kinds")
    assert f"[{'#' * lstm.BAR_WIDTH}] step 60 of 60" in report
    assert float(re.search(r"Held-out loss: (.*)", report)[1]) < 0.2
    assert sample == "the café is open\nthe café \n"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"", "0 characters are too few"),
        (b"caf\xe9 " * 200, "not UTF-8"),
        ("text".encode("utf-16-le") * 200, "binary or UTF-16"),
    ],
    ids=["missing", "empty", "latin-1", "utf-16"],
)
def test_a_bad_file_gets_one_clear_line(monkeypatch, tmp_path, contents, message):
    path = tmp_path / "text.txt"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(SystemExit, match=f"^train_lstm: .*text.txt: .*{message}[^\n]*$"):
        run(monkeypatch, path)


@pytest.mark.parametrize("option", ["--steps=0", "--rate=nan", "--length=-1"])
def test_a_bad_option_is_refused(monkeypatch, capsys, option):
    with pytest.raises(SystemExit):
        run(monkeypatch, "text.txt", option)
    assert "must be a positive number" in capsys.readouterr().err
