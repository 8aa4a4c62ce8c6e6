import re

import numpy as np
import pytest
from support import python

from jaxdata.writing.shelf import Shelf


def test_the_models_learn_and_the_attack_beats_chance(tmp_path):
    pytest.importorskip("optax")
    flags = ["--pool=400", "--shadows=2", "--steps=80", "--batch_size=32", f"--shelf={tmp_path}"]
    printed = python("scripts/shadow_models.py", *flags).stdout
    unseen = [float(share) for share in re.findall(r"([\d.]+)% on the rest", printed)]
    assert len(unseen) == 3 and min(unseen) > 55
    attack = Shelf(tmp_path).load("attack")
    accuracy = np.mean(attack["guess"] == attack["member"])
    assert f"Attack accuracy: {accuracy:.1%} of 400" in printed
    assert accuracy > 0.58  # Three standard errors above chance.
