"""The names and the format numbers of what a run stores. docs/formats.md describes the files."""

CONFIG_FILE, METRICS_FILE, SKIPPED_FILE = "config.yaml", "metrics.jsonl", "skipped.jsonl"
MODEL_FILE, RESULT_FILE = "model.safetensors", "result.json"
STOP_FILE, CHECKPOINTS, LOCK = "stopped.json", "checkpoints", ".lock"
RESULT_FORMAT = 1
STOP_FORMAT = 1
MODEL_FORMAT = 4
HIDDEN_LAYERS_FORMAT = 5  # only for a head that has them, which an earlier fastdg would leave out
ADAPTATION_FORMAT = 1
BEFORE_RETRAINING = "before-retraining"  # inside a run with train.retrain=true: the run that selected its step
ADAPTATION = "adaptation.json"  # in the folder that `fastdg adapt` writes
# result.json has these for `val_` and `target_`, as far as they apply.
POOLED_FIGURES = {"balanced_accuracy": "balanced accuracy", "macro_f1": "macro F1"}
POOLED_FIGURES["mean_average_precision"] = "mean average precision"
POOLED_FIGURES |= {"present_macro_f1": "macro F1 of the classes present", "worst_region": "worst-region accuracy"}
