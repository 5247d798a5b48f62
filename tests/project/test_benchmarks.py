from xml.etree import ElementTree

from benchmarks import chart


def test_the_chart_is_valid_and_says_what_missed():
    ratios = [chart.Ratio("a < b", 0.5, "jax", 0.5), chart.Ratio("slow", 40, "numpy", 1.1)]
    picture = ElementTree.fromstring(chart.draw(ratios))
    assert {"a < b", "0.50 of jax", "40.00 of numpy, missed"} <= {item.text for item in picture}
    assert all(float(x.get("x", 0)) + float(x.get("width", 0)) <= chart.WIDTH for x in picture)
