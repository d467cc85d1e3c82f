from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="layerwise",
    description="Layerwise pretraining of wide networks on small cards and laptops",
    long_description=Path(__file__).with_name("README.rst").read_text(encoding="utf-8"),
    long_description_content_type="text/x-rst",
    packages=find_packages(include=["layerwise", "layerwise.*"]),
    package_data={"layerwise": ["py.typed"]},
    python_requires=">=3.10",
    install_requires=["torch>=2.11,<3", "numpy>=1.26", "h5py>=3.10", "tqdm>=4.66"],
    extras_require={
        "test": ["pytest>=8", "pytest-xdist", "pandas", "scipy"],
        "lint": ["ruff", "mypy", "types-tqdm", "import-linter"],
    },
)
