import fnmatch
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeplug.agent import globs
from tests.agent.support import touch

PATTERNS = st.text("ab*?[]^-\\!é.\n", max_size=8)
NAMES = st.text("ab*?[]^-\\!é.\n", min_size=1, max_size=5)


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        ("tty*", ["tty", "ttyUSB0"], ["atty"]),
        ("*", [".hidden", "a\nb"], []),
        ("?", ["é"], ["", "ab"]),
        ("v[0-9]", ["v3"], ["v10", "va"]),
        ("v[^0-9]", ["va", "v^"], ["v3"]),
        ("v[!0]", ["v!", "v0"], ["v1"]),
        (r"a\*", ["a*"], ["ab"]),
        (r"[\]\-]", ["]", "-"], ["\\"]),
        ("[z-a]", [], ["a", "m", "z"]),
        ("[^z-a]", ["m"], []),
        ("{a,b}", ["{a,b}"], ["a"]),
        ("a**b*b", ["abb", "axbxbxb"], ["ab", "abbx"]),
        ("a]", ["a]"], []),
    ],
)
def test_matching_follows_go(pattern, yes, no):
    assert [name for name in yes + no if globs.matches(pattern, name)] == yes


@pytest.mark.parametrize("pattern", ["[", "[]", "[^]", "[]a]", "[a-]", "[-a]", "a\\", "[a/b]"])
def test_malformed_patterns_are_refused(pattern):
    with pytest.raises(ValueError, match=r"malformed|escapes nothing"):
        globs.check(pattern)


def test_many_stars_do_not_backtrack():
    assert not globs.matches("*a" * 100 + "b", "a" * 255)


@given(PATTERNS, NAMES)
def test_any_pattern_is_refused_or_watched_at_least_as_widely(pattern, name):
    try:
        globs.check(pattern)
    except ValueError:
        return
    assert not globs.matches(pattern, name) or fnmatch.fnmatchcase(name, globs.loosen(pattern))


@given(st.text("ab*?", max_size=8), st.text("ab", max_size=8))
def test_wildcards_agree_with_fnmatch(pattern, name):
    assert globs.matches(pattern, name) == fnmatch.fnmatchcase(name, pattern)


@given(NAMES, NAMES)
def test_an_escaped_name_matches_only_itself(name, other):
    escaped = "".join(f"\\{character}" for character in name)
    assert globs.matches(escaped, name)
    assert globs.matches(escaped, other) == (name == other)


def test_matches_come_in_byte_order_from_every_directory(tmp_path):
    touch(tmp_path, "/b/t2", "/b/t10", "/a/t1", "/a-/t1", "/c")
    assert globs.expand(tmp_path, "/*/t*") == ["/a-/t1", "/a/t1", "/b/t10", "/b/t2"]


def test_only_a_wildcard_matches_a_dangling_link(tmp_path):
    os.symlink("nowhere", tmp_path / "link")
    assert globs.expand(tmp_path, "/link") == []
    assert globs.expand(tmp_path, "/lin?") == ["/link"]


def test_links_are_followed_under_the_root_and_reported_unresolved(tmp_path):
    touch(tmp_path, "/real/node")
    os.symlink("/real", tmp_path / "alias")
    os.symlink("/dev/null", tmp_path / "outside")
    os.symlink("loop", tmp_path / "loop")
    assert globs.expand(tmp_path, "/alias/*") == ["/alias/node"]
    assert globs.expand(tmp_path, "/outside") == []
    assert globs.expand(tmp_path, "/loop") == globs.expand(tmp_path, "/loop/*") == []
