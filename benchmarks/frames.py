"""Registration beside scikit-image's, and the prediction of a PROBA-V scene beside TR-MISR's.

    python -m benchmarks.frames SCENE_FOLDER

Times do not depend on the weights, so both networks have fresh ones. Reading is not timed.
"""

import argparse
from pathlib import Path

import torch
from skimage.registration import phase_cross_correlation

from benchmarks.timing import hardware, print_table, race
from srforge.config import ConfigResolver, load
from srforge.data import Entry
from srforge.files import read_image
from srforge.inference import Predictor
from srforge.models import TRMISR
from srforge.transform import ChooseClearestImages, RegisterFrames

EXAMPLE = Path(__file__).parents[1] / "examples" / "probav.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path, help="a folder with LR*.png and QM*.png")
    folder = parser.parse_args().scene
    frames, masks = (
        torch.stack([read_image(path).pixels for path in sorted(folder.glob(pattern))], 1)
        for pattern in ("LR*.png", "QM*.png")
    )
    scene = Entry("scene", lrs=frames / 65535, qms=masks != 0)
    pairs = list(zip(scene.lrs[0].numpy(), scene.qms[0].numpy(), strict=True))
    first, clear = pairs.pop(int(scene.qms.sum((0, 2, 3)).argmax()))

    def masked_correlation() -> None:
        for frame, mask in pairs:
            phase_cross_correlation(first, frame, reference_mask=clear, moving_mask=mask)

    batch = Entry.collate([Entry(scene, alphas=torch.ones(frames.shape[1]))])
    model = ConfigResolver(load(EXAMPLE, ["train_data=.", "validation_data=."])).get("model")
    ours = Predictor(model, transforms=[RegisterFrames()], inputs=["lrs", "qms"], device="cpu")
    steps = [ChooseClearestImages(24), RegisterFrames(reference=0, subpixel=False)]
    published = TRMISR(3).set_io({"inputs": {"lrs": "lrs"}})
    theirs = Predictor(published, transforms=steps, inputs=["lrs", "qms"], device="cpu")

    rivals = {
        "Registration": {
            "RegisterFrames": lambda: RegisterFrames()(scene),
            "scikit-image, whole shifts only": masked_correlation,
        },
        "Prediction, with registration": {
            "FrameFusion": lambda: ours(batch),
            "TRMISR": lambda: theirs(batch),
        },
    }
    print(f"{hardware()}; {frames.shape[1]} frames")
    for task, pair in rivals.items():
        times = race(pair, seconds=3, rounds=3)
        rows = ((name, time, time / min(times.values())) for name, time in times.items())
        print_table([task, "Seconds", "Relative"], rows)


if __name__ == "__main__":
    main()
