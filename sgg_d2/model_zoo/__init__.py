"""Weights and configs that come from elsewhere, or with the package."""

from pathlib import Path


def config_path(name: str) -> Path:
    """One of our configs, such as "Demo/reldn.yaml", in an installed package or a checkout."""
    package = Path(__file__).resolve().parent.parent
    installed = package / "configs"
    return (installed if installed.is_dir() else package.parent / "configs") / name
