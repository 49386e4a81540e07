"""The package list. Everything else about the project is in pyproject.toml."""

from setuptools import find_packages, setup

# These install inside fastdg: a top-level `kernels` would shadow Hugging Face's package of that name.
LINKED = {"fastdg.kernels": "kernels", "fastdg.configs": "configs"}

setup(
    packages=[*find_packages(include=["fastdg", "fastdg.*"]), *LINKED],
    package_dir=LINKED,
    package_data={
        "fastdg": ["py.typed"],
        "fastdg.data.loading": ["blank.png"],
        "fastdg.configs": ["*.yaml", "search/*.yaml", "sweeps/*.yaml"],
        "fastdg.report": ["*.css", "*.html", "*.md"],
    },
)
