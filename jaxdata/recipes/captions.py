"""The input pipeline of CLIP (Radford et al. 2021), as OpenCLIP trains it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np

from jaxdata import ops
from jaxdata.data.combining import Mix
from jaxdata.data.source import Source
from jaxdata.errors import DataError, whole_number
from jaxdata.formats.loading import load_for
from jaxdata.ops.arguments import Following
from jaxdata.ops.base import Batch
from jaxdata.pipeline import Pipeline
from jaxdata.plan.shuffle import BlockShuffle
from jaxdata.recipes.assembly import Data, pipeline

_STATS = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


def clip(
    data: Data,
    tokenizer: Callable[[str], Any],
    *,
    batch_size: int,
    train: bool = True,
    size: int = 224,
    text: str = "txt",
    context_length: int = 77,
    seed: int = 0,
    shuffle: bool | BlockShuffle = True,
    dtype: Any = jnp.float32,
    **following: Unpack[Following],
) -> Pipeline:
    """Builds a pipeline of images and tokenized captions, normalized with CLIP's statistics.

    Training takes a bicubic crop of 90% to 100% of the image, and does not flip it. Evaluation
    resizes the shorter side to `size`, and crops the centre.

    Args:
      data: A source, a mix, or anything that `load` takes. Where `load` finds splits, `train` picks
        the training split, or else the validation or test split.
      tokenizer: Turns one caption into its token ids, `[n]` or `[1, n]`, including the tokens for
        the start and the end. It is called from several threads.
      batch_size: The number of rows in a global batch, over all hosts.
      train: True gives an endless, shuffled pipeline. False gives one ordered pass without
        augmentation, whose last batch is padded.
      size: The side of the square images, in pixels.
      text: The field that has one caption for each row.
      context_length: The length of a row of tokens. A shorter row is padded with zeros. A longer
        one is cut, and keeps its last token.
      seed: Decides the order of the rows and every random draw.
      shuffle: How to shuffle in training, as in `Pipeline`.
      dtype: The dtype of the images on the device: float32, bfloat16 or float16.
      **following: `masks`, `boxes` and `aligned`, as in `Pipeline`.

    Returns:
      A pipeline whose `image` is `[batch_size, size, size, 3]` of `dtype` on the device. In place
      of the captions it has `tokens`, as int32 `[batch_size, context_length]`.

    >>> import jaxdata as jd
    >>> pairs = jd.from_arrays(image=np.zeros((1, 40, 60, 3), np.uint8), txt=["cat"])
    >>> train = clip(pairs, lambda txt: [1, *txt.encode(), 2], batch_size=1, context_length=6)
    >>> train.batch_at(0)["tokens"].tolist()
    [[1, 99, 97, 116, 2, 0]]
    """
    if not callable(tokenizer):
        raise TypeError(f"tokenizer must be a function from text to ids, found {tokenizer!r:.60}.")
    tokens = _Tokens(tokenizer, text, whole_number("context_length", context_length, 2))
    if not isinstance(data, Source | Mix):
        data = load_for(data, train=train, fields=[text])
    for source in data.sources if isinstance(data, Mix) else [data]:
        if (spec := source.spec.get(text)) is None or spec.shape or spec.dtype.kind != "U":
            raise DataError(
                f"clip needs one caption for each row in the field {text!r}, but {source!r} has "
                "none. Load the captions with fields=[...], and name their field with text=."
            )
    crop = (
        ops.random_resized_crop(size, scale=(0.9, 1.0), interpolation="bicubic")
        if train
        else ops.resize_center_crop(size, 1, interpolation="bicubic")
    )
    host, device = [crop, ops.numpy(tokens)], [ops.to_float(dtype), ops.normalize(*_STATS)]
    return pipeline(
        data, train, following, shuffle, batch_size=batch_size, seed=seed, host=host, device=device
    )


@dataclasses.dataclass(frozen=True)
class _Tokens:
    """Replaces an example's caption by a row of tokens. Unlike a closure, it pickles."""

    tokenizer: Callable[[str], Any]
    text: str
    length: int

    def __call__(self, rng: np.random.Generator, example: Batch) -> Batch:
        ids = np.asarray(given := self.tokenizer(example[self.text]))
        if (
            not ids.ndim
            or ids.shape[:-1] not in ((), (1,))
            or (ids.size and ids.dtype.kind not in "iu")
        ):
            raise ValueError(
                f"The tokenizer returned {given!r:.60}. Make it return one list of integers, such "
                'as `lambda text: tokenizer(text)["input_ids"]` does for Hugging Face\'s.'
            )
        ids, tokens = ids.ravel(), np.zeros(self.length, np.int32)
        tokens[: len(ids)] = ids[: self.length]
        if len(ids) > self.length:
            tokens[-1] = ids[-1]
        return {name: x for name, x in example.items() if name != self.text} | {"tokens": tokens}
