"""Pictures with a planted mark, whose colour is the class, and ensembles that have learnt them."""

import numpy as np
from PIL import Image

import hatchrun

SIDE, MARK = 24, 5
COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}


def background(rng, side=SIDE):
    """Dull patches, with noise."""
    patches = Image.fromarray(rng.integers(80, 170, (5, 5, 3), np.uint8))
    smooth = np.asarray(patches.resize((side, side), Image.Resampling.BICUBIC))
    return (smooth + rng.normal(0, 12, smooth.shape)).clip(0, 255).astype(np.uint8)


def save(pixels, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(file)
    return file


def marked_folder(root, count, seed, names=tuple(COLOURS), side=SIDE, mark=MARK):
    """Class folders. It returns each file with its mark's top and left."""
    rng, corners = np.random.default_rng(seed), {}
    for index in range(count):
        pixels, name = background(rng, side), names[index % len(names)]
        top, left = rng.integers(side - mark, size=2)
        pixels[top : top + mark, left : left + mark] = COLOURS[name]
        corners[save(pixels, root / name / f"{seed}_{index:03}.png")] = top, left
    return dict(sorted(corners.items()))


def counted_folder(root, count, seed):
    """Loose pictures with any of the marks, and a sheet with columns for every kind of target."""
    rng, lines = np.random.default_rng(seed), ["file,blue,green,red,tags,weight"]
    for index in range(count):
        pixels, has = background(rng), rng.random(3) < 0.4
        for place, colour in enumerate(COLOURS.values()):
            left = rng.integers(SIDE - MARK)
            if has[place]:
                pixels[8 * place : 8 * place + MARK, left : left + MARK] = colour
        tags = ";".join(name for name, yes in zip(COLOURS, has, strict=True) if yes)
        weight = 5000 + 100 * has.sum() + rng.normal(0, 10)
        name = save(pixels, root / f"{seed}_{index:03}.png").name
        lines.append(f"{name},{','.join(map(str, has * 1))},{tags},{weight:.1f}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root


def trained(photos, folder, model="digitnet", **settings):
    """The folder of a small ensemble, beside its run's files."""
    settings = {"task.crop": 0, "report.images": False} | settings
    hatchrun.fit(
        *(model, photos, "hatch_b", 3, 12),
        **{"output_dir": folder, "settings": settings, "progress": False, "device": "cpu"},
    )
    return next(folder.glob("*/ensemble"))
