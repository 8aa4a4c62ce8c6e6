"""Globs and ranges beside names that have brackets or braces in them."""

import pytest

from jaxdata.formats.paths import nodes
from jaxdata.io.tree import Tree

FILES = [
    *("run [v2]/part-0.npz", "run [v2]/part-1.npz", "run 2/part-0.npz", "run v/part-5.npz"),
    *("a/run [v2]/x.npz", "b/run 2/x.npz", "set {1..2}/x.npz", "set 1/x.npz", "set 2/x.npz"),
    *("why?/x.npz", "whys/x.npz", "take [1]-0.npz", "take 1-0.npz"),
]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("run [v2]/part-*.npz", FILES[:2]),
        ("run [v2]/part-[05].npz", FILES[:1]),
        ("run [v2]/part-{0..1}.npz", FILES[:2]),
        ("run [[]v2]/part-*.npz", FILES[:2]),
        ("run [2v]/part-*.npz", FILES[2:4]),
        ("**/run [v2]/x.npz", ["a/run [v2]/x.npz"]),
        ("set {1..2}/*.npz", ["set {1..2}/x.npz"]),
        ("set {2..2}/*.npz", ["set 2/x.npz"]),
        ("why?/*.npz", ["why?/x.npz"]),
        ("take [1]-*.npz", ["take [1]-0.npz"]),
        ("run [v2]/part-5*.npz", []),
    ],
)
def test_a_name_that_exists_is_not_a_pattern(tmp_path, spec, expected):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    if expected:
        assert list(map(str, nodes(tmp_path / spec, Tree()))) == [
            str(tmp_path / name) for name in expected
        ]
    else:
        with pytest.raises(FileNotFoundError, match="No file matches"):
            nodes(tmp_path / spec, Tree())
