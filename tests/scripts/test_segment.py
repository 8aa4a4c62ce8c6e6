import re

import pytest
from support import python


def test_the_network_learns_outlines_and_classes():
    pytest.importorskip("optax")
    printed = python("scripts/segment.py", "--steps=600", "--scenes=2000").stdout
    score, chance = map(float, re.search(r"IoU: (.+)% \(chance: (.+)%\)", printed).groups())
    # Perfect outlines, filled with a class at random, would score (1 + 10 / 19) / 11, or 14%.
    assert 5 < chance < 100 / 11 and score > 19
