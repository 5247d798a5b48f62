import sys
from collections import defaultdict

from ndflow.engine import _site
from ndflow.engine._site import Lines, user_frame, user_site


def test_each_call_in_one_function_has_its_own_line_every_time():
    code = compile("first = find()\n\nsecond = find()", "script.py", "exec")
    for _ in range(2):
        names = {"find": user_site}
        exec(code, names)
        assert (names["first"], names["second"]) == (("script.py", 1), ("script.py", 3))


def test_code_that_comes_and_goes_is_neither_confused_nor_hoarded():
    """Freed code leaves its address to the next, as the cells of a notebook do."""
    for number in range(2 * _site._MOST_REMEMBERED):
        code = compile("\n" * (number % 5) + "find()", f"cell {number}", "eval")
        assert eval(code, {"find": user_site}) == (f"cell {number}", number % 5 + 1)
        del code
    assert len(_site._sites) <= _site._MOST_REMEMBERED


def test_a_line_that_is_found_later_is_the_one_that_python_gave():
    noted = []

    def note():
        frame = user_frame()
        noted.append((frame.f_code, frame.f_lasti, frame.f_lineno))

    source = "note()\nfor _ in range(20):\n    [\n        note(),\n\n        note()]\nnote()"
    exec(compile(source, "script.py", "exec"), {"note": note})
    lines = Lines()
    assert {line for _, _, line in noted} == {1, 4, 6, 7}
    for code, offset, line in noted:
        assert lines.site(code, offset) == ("script.py", line)


def test_a_depth_beyond_the_stack_gives_the_innermost_frame():
    assert user_frame(10_000) is sys._getframe()


def test_a_namespace_that_makes_up_missing_names_is_left_alone():
    names = defaultdict(list, find=user_site)
    assert eval("find()", names) == ("<string>", 1)
    assert "__name__" not in names
