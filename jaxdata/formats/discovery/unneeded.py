"""Which files of a remote folder belong to other splits, and so need not be fetched.

Only images and shards are ever left out, and only where their names leave no doubt. Label files
and everything else are always fetched.
"""

import re
from collections.abc import Collection

from jaxdata.codecs import images

_SHARD = re.compile(r"\.(tar|tar\.gz|tgz|parquet|arrow|tfrec(ords?)?)$|(^|/)[a-z]+-\d+-of-\d+$")
# Each word for a split, and the one word that stands for all of its synonyms.
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def of_other_splits(split: str | None, names: Collection[str]) -> set[str]:
    """Those of `names`, which are paths within one folder, that `split` does not read."""
    wanted = (split or "train").lower()
    own = _splits_in(wanted)
    data = (name for name in names if not name.endswith("metadata.parquet"))
    shards = {name: _splits_in(name) for name in data if _SHARD.search(name.lower())}
    pictures = [name for name in names if name.lower().endswith(images.SUFFIXES)]
    others: set[str] = set()
    # With no split asked for and none named train, the only split that there is gets loaded.
    if split or any(own & splits for splits in shards.values()):
        others.update(n for n, s in shards.items() if s and not s & own and wanted not in n.lower())
    # A folder named train that has images directly in it may be a class.
    depths = {name.count("/") for name in pictures if name.lower().startswith("train/")}
    if split or min(depths, default=0) > 1:
        for name in pictures:
            top = name.partition("/")[0].lower()
            if top in _SPLITS and _SPLITS[top] not in own:
                others.add(name)
    return others


def _splits_in(name: str) -> set[str]:
    return {_SPLITS[word] for word in re.split(r"[\W\d_]+", name.lower()) if word in _SPLITS}
