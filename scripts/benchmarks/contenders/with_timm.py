"""timm's side of check_timm_model.py: `with_timm.py MODEL [OURS.npz]` prints JSON.

With the model alone, that is its preprocessing. With our images, it is how the two compare.
"""

import json
import sys

import numpy as np
import timm
import torch
from PIL import Image


def main(name: str, ours: str | None = None) -> dict:
    model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    if ours is None:
        return config
    transform, arrays = timm.data.create_transform(**config), np.load(ours)
    level = 255 * torch.tensor(config["std"])[:, None, None]
    same, levels = 0, []
    for image, file in zip(arrays["image"], arrays["path"], strict=True):
        pair = [
            torch.from_numpy(image).permute(2, 0, 1),
            transform(Image.open(file).convert("RGB")),
        ]
        with torch.no_grad():
            first, second = model(torch.stack(pair)).argmax(1).tolist()
        same += first == second
        levels.append(float(((pair[0] - pair[1]).abs() * level).mean()))
    return {"same": same, "levels": np.mean(levels)}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
