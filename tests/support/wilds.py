"""Small folders in the shape of WILDS's four releases. The tables have the columns that WILDS's scripts write."""

import csv
import zlib
from itertools import product

import numpy as np
from PIL import Image

VERSIONS = {"camelyon17": "1.0", "iwildcam": "2.0", "fmow": "1.1", "rxrx1": "1.0"}
SPECIES = ["empty", "tayassu pecari", "dasyprocta punctata", "Tayassu  Pecari"] + [f"species {n}" for n in range(4, 12)]
LAND_USES = ["airport", "airport_hangar", "airport_terminal", "amusement_park"]  # WILDS's first four
COUNTRIES = [
    ("Korea, Republic of", "KOR", "Asia"),
    ("Namibia", "NAM", "Africa"),
    ("Côte d'Ivoire", "CIV", "Africa"),
    ("France", "FRA", "Europe"),
]
TIMES = [
    "2002-03-01T10:00:00Z",
    "2011-06-01T10:00:00Z",
    "2012-12-31T23:59:59Z",
    "2013-01-01T00:00:00Z",
    "2015-12-31T23:59:59Z",
    "2016-01-01T00:00:00Z",
    "2017-07-07T07:07:07Z",
]


def guess(path, label, classes):
    """A prediction that depends only on the file, and is right about half of the time."""
    number = zlib.crc32(path.encode())
    return label if number % 5 < 2 else number // 5 % classes


def write_wilds(parent, name, size=1):
    """`size` multiplies the images of Camelyon17 and FMoW."""
    root = parent / f"{name}_v{VERSIONS[name]}"
    root.mkdir(parents=True)
    (root / f"RELEASE_v{VERSIONS[name]}.txt").write_text(f"{name}\n")
    {"camelyon17": _camelyon17, "iwildcam": _iwildcam, "fmow": _fmow, "rxrx1": _rxrx1}[name](root, size)
    return root


def _camelyon17(root, size):
    rows = []
    for center, (slide, patch) in product(range(5), product(range(2), range(6 * size))):
        if patch >= 6 * size - center:  # hospitals differ in size
            continue
        patient, node, x, y = f"{20 * center + 4 * slide:03}", slide + 1, 3328 + 96 * patch, 21792
        tumor, split = patch % 2, int((patch + slide) % 4 == 3 or (patch, slide) == (0, 1))
        rows.append([len(rows), patient, node, x, y, tumor, 10 * center + slide, center, split])
        name = f"patient_{patient}_node_{node}"
        _image(root, f"patches/{name}/patch_{name}_x_{x}_y_{y}.png", tumor, "RGBA")
    _table(root / "metadata.csv", ",patient,node,x_coord,y_coord,tumor,slide,center,split", rows)


def _iwildcam(root, size):
    """Its cameras are of very unequal size, and some share no species."""
    seen = [("train", 0, [0] * 14 + [1, 2, 3]), ("train", 1, [4]), ("train", 2, [0, 5, 6, 7, 8, 9, 10, 11, 11, 2])]
    seen += [("train", 10, [1, 1]), ("id_val", 0, [0, 0, 1]), ("id_val", 2, [5, 11]), ("id_test", 0, [0, 2, 3])]
    seen += [("id_test", 3, [0, 7]), ("val", 4, [0] * 7 + [1, 2, 2]), ("val", 5, [10, 2]), ("test", 6, [3])]
    seen += [("test", 7, [0] * 6 + [11] * 3), ("test", 8, [1, 0, 4]), ("test", 9, [4, 4])]
    rows = []
    for split, location, labels in seen:
        for y in labels:
            n = len(rows)
            name, time = f"{zlib.crc32(bytes([n])):08x}-21bc-11ea-a13a", f"2013-06-{n % 28 + 1:02} 09:00:00.000"
            rows.append([n, split, location, 7 * location + 3, n, f"seq-{n}", y, 3 * y, time, f"{name}.jpg", name])
            _image(root, f"train/{name}.jpg", y, size=(20, 16))
    header = ",split,location_remapped,location,sequence_remapped,seq_id,y,category_id,datetime,filename,image_id"
    _table(root / "metadata.csv", header, rows)
    names = [[y, 3 * y, name] for y, name in enumerate(SPECIES)] + [[99999, 500, "start"], [99999, 501, "end"]]
    _table(root / "categories.csv", "y,category_id,name", names)


def _fmow(root, size):
    rows = []
    codes = ["KOR", "NAM", "KO-", "FRA", "CIV"]  # the third is in no region
    for _, time, split in product(range(8 * size), TIMES, ["seq", "train", "val", "test"]):
        n = len(rows)
        label = zlib.crc32(str(n).encode()) % len(LAND_USES)
        file = f"{LAND_USES[label]}_{n}_0_rgb.jpg"
        rows.append([split, file, f"{split}/{LAND_USES[label]}/{file}", LAND_USES[label], codes[n % 5], 0, time])
        _image(root, f"images/rgb_img_{n}.png", label)
    _table(root / "rgb_metadata.csv", "split,img_filename,img_path,category,country_code,cloud_cover,timestamp", rows)
    _table(root / "country_code_mapping.csv", "name,alpha-3,region", COUNTRIES)


def _rxrx1(root, size):
    rows = []
    experiments = {"HEPG2-01": "train", "HUVEC-02": "train", "RPE-01": "train", "HEPG2-08": "val", "U2OS-05": "test"}
    for (experiment, dataset), sirna, site in product(experiments.items(), range(11), (1, 2)):
        plate, well = 1 + sirna % 2, f"{'BCD'[sirna % 3]}{2 + sirna:02}"
        well_id, cells = f"{experiment}_{plate}_{well}", experiment.split("-")[0]
        rows.append([f"{well_id}_{site}", well_id, cells, dataset, experiment, plate, well, site, f"s{sirna}", sirna])
        _image(root, f"images/{experiment}/Plate{plate}/{well}_s{site}.png", sirna)
    _table(root / "metadata.csv", "site_id,well_id,cell_type,dataset,experiment,plate,well,site,sirna,sirna_id", rows)


def _table(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header.split(","), *rows])


def _image(root, path, label, mode="RGB", size=(16, 16)):
    """Noise around a colour that stands for the class."""
    colour = np.random.default_rng(label).integers(40, 216, 3)
    pixels = colour + np.random.default_rng(zlib.crc32(path.encode())).normal(0, 30, (*size[::-1], 3))
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert(mode).save(root / path)
