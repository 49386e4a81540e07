"""forecast.json and adaptation.json in format 1, as they were released. These never change."""

FORECAST = {
    "format": 1,
    "by": "accuracy",
    "recipes": [
        {
            "name": "erm",
            "by_domain": {"neon": 0.25, "pen": 0.75},
            "mean": 0.5,
            "range": [0.25, 0.75],
            "source_validation": 0.875,
        }
    ],
    "chosen": "erm",
    "range": [0.25, 0.75],
    "optimistic": False,
    "final": "final",
    "caveats": [{"left_out": "neon", "kind": "one_class", "text": "The model seems to predict one class."}],
}

ADAPTATION = {
    "format": 1,
    "from": "/runs/first",
    "method": "t3a",
    "images": 100,
    "settings": {"supports": 20, "batch": 32, "seed": 0, "precision": "fp32"},
    "paths": ["/digits/neon"],
    "predicted_before": {"0": 60, "1": 40},
    "predicted_after": {"0": 50, "1": 50},
    "on_target": {
        "data": "digits",
        "method": "erm",
        "seed": 0,
        "keys": {"method": "erm", "seed": 0, "data.target": "neon", "train.reuse_scoring": "auto"},
        "target": "neon",
        "figure": "accuracy",
        "before": 0.625,
        "after": 0.75,
    },
}
