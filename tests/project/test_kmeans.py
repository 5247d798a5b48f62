import importlib.util
import io
import json
import sys

import numpy as np
import pytest
from sklearn import cluster, datasets

from tests.helpers import ROOT

specification = importlib.util.spec_from_file_location("kmeans", ROOT / "examples" / "kmeans.py")
kmeans = importlib.util.module_from_spec(specification)
specification.loader.exec_module(kmeans)


def digits():
    return datasets.load_digits().data


def pixels():
    return datasets.load_sample_image("china.jpg").reshape(-1, 3) / 255


@pytest.mark.parametrize(("load", "clusters", "restarts"), [(digits, 10, 3), (pixels, 5, 2)])
async def test_it_agrees_with_scikit_learn(load, clusters, restarts):
    points, generator = load(), np.random.default_rng(0)
    # Both data sets lie on a grid. Off it, no point is tied between two starting centres.
    starts = [
        kmeans.choose_start(generator, points, clusters)
        + generator.normal(0, 1e-3, points[:clusters].shape)
        for _ in range(restarts)
    ]
    for start, ours in zip(starts, await kmeans.run_restarts(points, starts), strict=True):
        theirs = cluster.KMeans(clusters, init=start, n_init=1, tol=0, algorithm="lloyd").fit(
            points
        )
        np.testing.assert_array_equal(ours.labels, theirs.labels_)
        np.testing.assert_allclose(ours.centres, theirs.cluster_centers_, atol=1e-9)
        assert (ours.steps, ours.inertia) == (theirs.n_iter_, pytest.approx(theirs.inertia_))


def run(monkeypatch, folder, *arguments):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", ["kmeans.py", *arguments])
    kmeans.main()


@pytest.mark.parametrize("dtype", ["f2", ">f8", "u1"])
def test_it_reports_the_result_and_writes_a_trace(tmp_path, monkeypatch, capsys, dtype):
    points = np.array([[0, 0], [0, 2], [9, 0], [9, 2]], dtype, order="F")
    np.save(tmp_path / "points.npy", points)
    run(monkeypatch, tmp_path, "points.npy", "--clusters", "2")
    output = capsys.readouterr().out
    for expected in "Best inertia: 4\n", "2 points around [9. 1.]", "(best inertia 4)":
        assert expected in output
    events = json.loads((tmp_path / "kmeans-trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "while_loop" and event["ph"] == "X" for event in events) == 4


def test_a_cluster_may_be_empty(tmp_path, monkeypatch, capsys):
    np.save(tmp_path / "points.npy", np.ones((9, 2)))
    run(monkeypatch, tmp_path, "points.npy")
    assert "Best inertia: 0\n" in capsys.readouterr().out


def saved(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("contents", "reason"),
    [
        (None, "No such file"),
        (b"", "not a .npy file"),
        (b"1,2\n3,4\n", "not a .npy file"),
        (saved(np.ones((9, 2)))[:-5], "damaged"),
        (saved(np.ones((9, 2)))[:20], "damaged"),
        (saved(np.full((9, 2), None)), "not an array of numbers"),
        (saved(np.full((9, 2), "a")), "expected real numbers"),
        (saved(np.ones(9)), r"got shape \(9,\)"),
        (saved(np.ones((3, 2))), "3 points are too few for 8 clusters"),
        (saved(np.array([[1.0]] * 8 + [[np.nan]])), "row 8 holds NaN"),
        (saved(np.full((9, 2), 1e300)), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_gets_one_clear_line(tmp_path, monkeypatch, contents, reason):
    if contents is not None:
        (tmp_path / "points.npy").write_bytes(contents)
    with pytest.raises(SystemExit, match=rf"\Akmeans: points.npy: .*{reason}.*\Z"):
        run(monkeypatch, tmp_path, "points.npy")
