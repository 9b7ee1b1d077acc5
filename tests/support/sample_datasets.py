"""One small dataset, written by hand in each format that has no writer of ours."""

import json

import h5py
import numpy as np
from PIL import Image

SIZES = {"7": (512, 256), "9": (128, 512)}
OBJECTS = {
    "7": [("man", [10, 20, 110, 220], ["tall"]), ("épée", [100, 40, 200, 80], ["old", "red"])],
    "9": [("horse", [0, 0, 64, 400], []), ("man", [20, 30, 60, 90], [])],
}
RELATIONS = {"7": [(0, "holds", 1)], "9": [(1, "on", 0), (1, "near", 0)]}
NAMES = {
    "label": ["man", "horse", "épée"],
    "predicate": ["on", "near", "holds"],
    "attribute": ["tall", "old", "red"],
}


def described(dataset):
    """Without ids or the order of objects, so that all formats can agree."""
    result = {}
    for graph in dataset:
        objects = [
            (
                graph.names.objects[label],
                box,
                [graph.names.attributes[i] for i in graph.attributes[rows, 1]],
            )
            for label, box, rows in zip(
                graph.labels, graph.boxes.round(6).tolist(), graph.attribute_rows()
            )
        ]
        triplets = [
            (objects[x.subject_index], x.predicate, objects[x.object_index])
            for x in graph.triplets()
        ]
        result[graph.image_id.removesuffix(".jpg")] = (
            (graph.width, graph.height),
            sorted(objects),
            triplets,
        )
    return result


EXPECTED = {
    key: (SIZES[key], sorted(x), [(x[s], name, x[o]) for s, name, o in RELATIONS[key]])
    for key, x in OBJECTS.items()
}


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False), "utf-8")
    return path


def write_photos(*folders):
    for (key, size), folder in zip(SIZES.items(), folders * 2):
        folder.mkdir(exist_ok=True)
        Image.new("RGB", size, (int(key), 99, 0)).save(folder / f"{key}.jpg")


def xywh(box):
    return dict(zip("xywh", (box[0], box[1], box[2] - box[0], box[3] - box[1])))


def image_data(folder, before=()):
    sizes = {**dict.fromkeys(before, (1, 1)), **SIZES}
    records = [{"image_id": int(k), "width": w, "height": h} for k, (w, h) in sizes.items()]
    write_json(folder / "image_data.json", records)


def vg150(folder, **changes):
    objects = [x for listed in OBJECTS.values() for x in listed]
    corners = np.array([box for _, box, _ in objects]) * 2  # both longer sides are 512
    ids = {kind: {name: i for i, name in enumerate(x, start=1)} for kind, x in NAMES.items()}
    relations = [
        (s + 2 * n, p, o + 2 * n) for n, x in enumerate(RELATIONS.values()) for s, p, o in x
    ]
    arrays = {
        "split": [0, 2],
        "boxes_1024": np.hstack(
            [(corners[:, :2] + corners[:, 2:]) // 2, corners[:, 2:] - corners[:, :2]]
        ),
        "labels": [[ids["label"][name]] for name, *_ in objects],
        "attributes": [([ids["attribute"][a] for a in x] + [0] * 10)[:10] for *_, x in objects],
        "relationships": [(s, o) for s, _, o in relations],
        "predicates": [[ids["predicate"][p]] for _, p, _ in relations],
        **{"img_to_first_box": [0, 2], "img_to_last_box": [1, 3]},
        **{"img_to_first_rel": [0, 1], "img_to_last_rel": [0, 2]},
    }
    with h5py.File(folder / "VG-SGG.h5", "w") as file:
        for name, values in (arrays | changes).items():
            if values is not None:
                file[name] = values if isinstance(values, h5py.ExternalLink) else np.int32(values)
    write_json(folder / "VG-SGG-dicts.json", {f"{kind}_to_idx": x for kind, x in ids.items()})
    image_data(folder, before=["1592"])
    return folder / "VG-SGG.h5"


def raw_vg(folder):
    parts = {"objects": [], "attributes": [], "relationships": []}
    for key, listed in OBJECTS.items():
        objects = [
            {"object_id": int(key) * 10 + i, "names": [x[0]], **xywh(x[1])}
            for i, x in enumerate(listed)
        ]
        records = {
            "objects": [{**x, "merged_object_ids": [x["object_id"] + 500]} for x in objects],
            "attributes": [{**x, "attributes": a or None} for x, (*_, a) in zip(objects, listed)],
            "relationships": [
                {
                    "predicate": p.upper(),
                    "subject": objects[s],
                    "object": {**objects[o], "object_id": objects[o]["object_id"] + 500},
                }
                for s, p, o in RELATIONS[key]
            ],
        }
        for part, found in records.items():
            parts[part].append({"image_id": int(key), part: found})
    image_data(folder)
    return [write_json(folder / f"{part}.json", records) for part, records in parts.items()][-1]


def gqa(folder):
    content = {}
    for key, listed in OBJECTS.items():
        objects = {
            f"{key}{i}": {
                **{"name": name, "attributes": attributes, **xywh(box)},
                "relations": [
                    {"name": p, "object": f"{key}{o}"} for s, p, o in RELATIONS[key] if s == i
                ],
            }
            for i, (name, box, attributes) in enumerate(listed)
        }
        content[key] = {"width": SIZES[key][0], "height": SIZES[key][1], "objects": objects}
    return write_json(folder / "val_sceneGraphs.json", content)


def csv_rows():
    of_box = ("", "_x1", "_y1", "_x2", "_y2", "_attributes")
    rows = [
        [
            "image",
            "width",
            "height",
            "predicate",
            *(x + y for x in ("subject", "object") for y in of_box),
        ]
    ]
    for key, listed in OBJECTS.items():
        cells = [[name, *map(float, box), "|".join(attributes)] for name, box, attributes in listed]
        rows += [[f"{key}.jpg", *SIZES[key], p, *cells[s], *cells[o]] for s, p, o in RELATIONS[key]]
    return [list(map(str, row)) for row in rows]


def triplet_csv(folder, rows=None):
    (folder / "a.csv").write_text(
        "".join(",".join(row) + "\n" for row in rows or csv_rows()), "utf-8"
    )
    return folder / "a.csv"


WRITERS = {"vg150": vg150, "raw_vg": raw_vg, "gqa": gqa, "csv": triplet_csv}
