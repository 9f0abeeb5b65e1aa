"""What earlier releases stored, in today's form. No other module knows the old formats."""

from typing import Any

from hatchrun.metrics import wilson_interval
from hatchrun.utils.files import digest

type Json = dict[str, Any]


def manifest(values: Json) -> Json:
    """A saved ensemble's manifest, of any format."""
    if values["method"] == "mc_dropout" and not values.get("method_options"):
        # Format 1 did not store the rate. Prediction does not need it, since the masks are saved.
        values["method_options"] = {"dropout": 0.0}
    if values["architecture"].get("name") == "dinov2":  # format 2's read only its last blocks
        values["architecture"].setdefault("summarises", False)
    if "method_mark" in values:  # format 2 had this mark only for a user's method
        values["members_mark"] = values.pop("method_mark")
    if (calibration := values["calibration"]) is not None:
        if not {"temperature", "scores"} <= calibration.keys():
            raise ValueError("its calibration is incomplete")
        # Formats 1 and 2 did not list classes that are the numbers from 0.
        values["classes"] = values.get("classes") or list(range(values["output_shape"][0]))
        calibration["confidences"] = calibration.get("confidences") or []
        if calibration["scores"] and not calibration.get("labels"):
            # Format 1 had one conformal threshold for all classes, as if they were one class.
            calibration |= {"labels": [0] * len(calibration["scores"]), "class_count": 1}
    return values


def has_checksum(manifest: Json) -> bool:
    return "checksum" in manifest or manifest["format_version"] > 1


def run(values: Json) -> Json:
    """A run folder's `run.json`, of any format."""
    values = _run_of_format_1(values) if values["format_version"] == 1 else values
    # Up to format 2, images were taken to be independent, and calibration had no bias.
    for row in values.get("per_class", []):
        if "recall_interval" not in row:
            row["recall_interval"] = (
                wilson_interval(row["right"], row["images"]) if row["images"] else None
            )
    for rule in values.get("acceptance", []):
        rule |= {"groups": 0, "wrong_by_class": []} | rule
    if "kind" not in values:  # only classifiers had a run folder, and it gave classes as numbers
        values |= {"kind": "classes", "scatter": {}}
        values["test_images"] = int(sum(values["reliability"]["raw"]["images"]))
        for row in values.get("suspects", []):
            row["label"] = row.pop("true_label")
        for row in (*values.get("mistakes", []), *values.get("suspects", [])):
            for key in row.keys() & {"true_label", "label", "suggested_label"}:
                row[key] = values["classes"][row[key]]
    return {"defaults": {}, "test_groups": 0, "bias": []} | values


def _run_of_format_1(values: Json) -> Json:
    # Format 1 left out these two settings where they had their defaults.
    method, settings, defaults = values["method"], values["settings"], dict[str, float]()
    if method == "mc_dropout":
        defaults["method.samples"] = 256
    trained = "." in settings.get("task.model", "")  # such a name has a tag for pretrained weights
    trained = trained or {"task.checkpoint", "task.pretrained"} & settings.keys()
    if values["recipe"] == "fast" and method in ("hatch_a", "hatch_b") and not trained:
        defaults["method.keep"] = 0.5
    lists = "notes", "per_class", "pooled_classes", "acceptance", "mistakes", "suspects"
    added: Json = {"own_images": False, "left_out_images": 0, "guessing": {}, "confusion": {}}
    added |= {name: [] for name in lists}
    return added | values | {"defaults": defaults | values.get("defaults", {})}


def network_key(lineage: list[Json]) -> str:
    """The key under which 0.2.0 stored a network, from its ancestors' descriptions and its own."""
    key = None
    for description in lineage:
        problem, _, cut = description["problem"].partition("/")
        old: Json = description | {"problem": problem, "parent": key, "dropout": 0.0}
        old |= {"share": cut} if cut else {}
        old |= {"per_batch": True} if old.pop("common_batches", False) else {}
        old |= old.pop("method")[1] if old.get("method", [""])[0] == "mc_dropout" else {}
        key = digest(old)
    return str(key)
