"""A run's folder in format 1, built from docs/formats.md with none of fastdg's code.

This recipe never changes: users have folders like the one that it builds. A new format gets a new recipe beside it.
"""

import hashlib
import json
import struct
import zlib

import torch
from safetensors.torch import save

STEP, SELECTED, CLASSES = 4, 2, ["dark", "light"]
KEYS = json.loads("""
    {"method": "teach_dcaug_sfa", "seed": 0, "data.target": "fog", "data.image_size": 16,
    "data.batch_per_domain": 2, "data.holdout": 0.2, "data.backend": "torch", "data.threads": null,
    "data.cache_gb": 1.0, "augment.crop": false, "augment.crop_area": 0.7, "augment.flip": 0.0,
    "augment.jitter": 0.3, "augment.gray": 0.1, "augment.policy": "trivial", "augment.space": "wider",
    "augment.num_ops": 1, "augment.magnitude": 9, "model.name": "digits_cnn", "model.pretrained": false,
    "model.dropout": 0.0, "model.freeze_bn": true, "model.feature_scale": 8.0, "train.steps": 4,
    "train.eval_every": 2, "train.log_every": 2, "train.checkpoint_every": null, "train.micro_batch": null,
    "train.device": "cpu", "train.precision": "fp16", "train.compile": false, "train.cuda_graphs": false,
    "train.reuse_scoring": "auto", "train.profile": false, "optim.name": "adam", "optim.lr": 0.001,
    "optim.backbone_lr_scale": 1.0, "optim.weight_decay": 0.0, "optim.momentum": 0.9, "dcaug.reward": "label",
    "dcaug.lam": 0.5, "dcaug.per_sample": true, "dcaug.domain_model": "auto", "dcaug.domain_pretrained": "auto",
    "dcaug.domain_lr": null, "teacher.decay": 0.5, "teacher.final": true, "sfa.enabled": true, "sfa.alpha": true,
    "sfa.beta": true, "sfa.adaptive": true, "sfa.sigma": 1.0, "sfa.sigma_beta": null, "sfa.sigma_is": "variance",
    "sfa.distribution": "normal", "sfa.layer": "auto", "sfa.gamma": 1.0, "sfa.warmup": 1, "sfa.update_every": 2,
    "sfa.discount": 0.3, "sfa.covariance_of": "clean", "sfa.noisy_updates_bn": false}
""")
METRICS = [
    {"step": 2, "loss": 0.75, "wider_fraction": 0.5, "images_per_second": 20.0},
    {"step": 2, "val_accuracy": 1.0, "val_loss": 0.5, "val_by_domain": {"day": 1.0, "night": 1.0}},
    {"step": 4, "loss": 0.5, "wider_fraction": 0.25, "images_per_second": 20.0},
    {"step": 4, "val_accuracy": 0.75, "val_loss": 0.25, "val_by_domain": {"day": 0.5, "night": 1.0}},
]


def write_images(root):
    contents = {}
    for shade, domain in enumerate(["day", "fog", "night"]):
        for level, name in enumerate(CLASSES):
            (root / domain / name).mkdir(parents=True)
            digests = b""
            for number in range(5):
                pixels = bytes(150 * level + 10 * shade + (number + 1) * i % 61 for i in range(3 * 16 * 16))
                file = b"P6 16 16 255\n" + pixels
                (root / domain / name / f"{number}.ppm").write_bytes(file)
                digests += struct.pack("<II", zlib.crc32(file[-4096:]), len(file))
            contents[f"{domain}/{name}"] = [5, hashlib.sha256(digests).hexdigest()[:16]]
    return contents


def numbers(shape, phase):
    return 0.05 * torch.sin(phase + torch.arange(torch.Size(shape).numel()).square() % 1009).view(shape)


def weights(phase):
    shapes = {"head.weight": (2, 64), "head.bias": (2,)}
    for block, width in enumerate([3, 64, 64, 64]):
        shapes |= {f"backbone.blocks.{block}.0.weight": (64, width, 3, 3), f"backbone.blocks.{block}.0.bias": (64,)}
    return {name: numbers(shape, phase) for name, shape in shapes.items()}


def selected_weights():
    return {name.removeprefix("backbone.").replace("head.", "fc."): value for name, value in weights(4).items()}


def training_state():
    state = {f"label/model/{name}": value for name, value in weights(0).items()}
    state |= {f"label/teacher/{name}": value for name, value in weights(1).items()}
    for name, value in weights(2).items():
        moments = {"step": torch.tensor(4.0), "exp_avg": value / 10, "exp_avg_sq": value.square() + 1e-4}
        state |= {f"label/optimizer/{name}/{kind}": moment for kind, moment in moments.items()}
    return state | {
        "label/sfa/_extra_state": torch.tensor(1),
        "label/sfa/window": numbers((4, 64), 3),
        "label/sfa/window_labels": torch.tensor([0, 1, 1, 0]),
        "label/sfa/covariance.rows": numbers((96, 64), 5),
        "label/sfa/covariance.owner": torch.arange(96) % 2,
        "label/sfa/covariance.age": torch.tensor([0] * 8 + [2**30] * 88),
        "loss_scale/scale": torch.tensor(512.0),
        "loss_scale/good_steps": torch.tensor(3),
    }


def checked_bytes(name, array):
    return f"{name} {array.dtype} {list(array.shape)}".encode() + array.tobytes()


def build(root, out):
    images = write_images(root)
    keys = KEYS | {"data.root": str(root), "out": str(out)}
    preprocessing = {
        "image_size": 16,
        "resize": "bilinear",
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    }
    described = {
        "fastdg_format": 1,
        "step": SELECTED,
        "classes": CLASSES,
        "feature_scale": 8.0,
        "preprocessing": preprocessing,
    }
    metadata = {"format": "pt", "model": "digits_cnn"} | {name: json.dumps(value) for name, value in described.items()}
    files = {
        "model": save(selected_weights(), metadata),
        "metrics": "".join(json.dumps(line) + "\n" for line in METRICS).encode(),
    }

    tensors = training_state() | {
        f"files/{name}": torch.tensor(list(file), dtype=torch.uint8) for name, file in files.items()
    }
    values = {
        "format": 1,
        "tensors_crc32": zlib.crc32(b"".join(checked_bytes(name, tensors[name].numpy()) for name in sorted(tensors))),
        "step": STEP,
        "evaluated": STEP,
        "selected": {"step": SELECTED, "by_domain": {"day": 1.0, "night": 1.0}, "loss": 0.5},
        "unlogged": [],
        "throughput": {"on": "1 x CPU", "images_and_seconds": [12, 0.6]},
        "config": keys,
        "images": images,
    }
    result = {
        "format": 1,
        "method": "teach_dcaug_sfa",
        "seed": 0,
        "sources": ["day", "night"],
        "target": "fog",
        "classes": CLASSES,
        "steps": STEP,
        "selected_step": SELECTED,
        "val_accuracy": 1.0,
        "val_by_domain": {"day": 1.0, "night": 1.0},
        "target_accuracy": 0.625,
        "images_per_second": 20.0,
        "backend": "torch",
        "device": "cpu",
        "device_name": "CPU",
        "precision": "fp16",
        "compiled": False,
        "cuda_graphs": False,
        "reused_scoring": True,
        "kernels": {"select": "torch", "noise": "torch"},
        "world_size": 1,
        "synthetic_data": False,
        "data_fingerprint": hashlib.sha256(json.dumps(images, sort_keys=True).encode()).hexdigest()[:16],
        "versions": {"python": "3.11.7", "fastdg": "0.1.0"},
    }
    sections = {}
    for key, value in keys.items():
        section, _, name = key.rpartition(".")
        (sections.setdefault(section, {}) if section else sections)[name] = value

    (out / "checkpoints").mkdir(parents=True)
    text = json.dumps(values)
    checkpoint = save(tensors, {"checkpoint": text, "crc32": str(zlib.crc32(text.encode()))})
    (out / f"checkpoints/step-{STEP}.safetensors").write_bytes(checkpoint)
    header = "# Every key of a fastdg run. Training from this file repeats it.\n# format: 1\n"
    (out / "config.yaml").write_text(
        header + "".join(f"{name}: {json.dumps(value)}\n" for name, value in sections.items())
    )
    (out / "metrics.jsonl").write_bytes(files["metrics"])
    (out / "model.safetensors").write_bytes(files["model"])
    (out / "result.json").write_text(json.dumps(result))


def lose_a_file(root, out):
    file = root / "night/dark/3.ppm"
    content = file.read_bytes()
    place = {
        "domain": "night",
        "class": "dark",
        "row": 23,
        "part": 0,
        "digest": len(content) << 32 | zlib.crc32(content),
    }
    line = {"path": "night/dark/3.ppm", "reason": "No such file or directory", "place": place}
    (out / "skipped.jsonl").write_text(json.dumps(line) + "\n")
    file.unlink()


def make_it_a_sweep(root, out):
    """Of this run, and of a second seed that never started."""
    runs = {
        name: {"rows": ["mine"], "keys": KEYS | {"data.root": str(root), "out": None, "seed": seed}}
        for seed, name in enumerate([out.name, "other"])
    }
    (out.parent / "sweep.json").write_text(json.dumps({"format": 1, "runs": runs}))
