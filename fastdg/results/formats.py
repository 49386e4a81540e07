"""What marks a run's files, for the code that reads them without torch. docs/formats.md has the rest."""

RESULT_FORMAT = 1
FOLDER_FORMAT = 1  # of config.yaml, metrics.jsonl and skipped.jsonl
CONFIG_HEADER = b"# Every key of a fastdg run. Training from this file repeats it.\n"  # also marks the folder as ours
