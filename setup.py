"""Packaging. The dependencies are listed once, in requirements/."""

from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent


def requirements(name: str) -> list[str]:
    lines = (ROOT / "requirements" / f"{name}.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith(("#", "-"))]


setup(
    name="megatron-deepy",
    version="0.1.0",
    description="Pretrain language models with GPT-NeoX's configs on today's PyTorch",
    long_description=(ROOT / "README.md").read_text(),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["megatron", "megatron.*"]),
    install_requires=requirements("requirements"),
    extras_require={
        path.stem.removeprefix("requirements-"): requirements(path.stem)
        for path in (ROOT / "requirements").glob("requirements-*.txt")
    },
    entry_points={"console_scripts": ["deepy = megatron.launch.cli:main"]},
)
