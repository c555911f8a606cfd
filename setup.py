"""Installs ``configs/`` inside the package. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["capo_jax*"]), "capo_jax.configs"],
    package_dir={"capo_jax": "capo_jax", "capo_jax.configs": "configs"},
    package_data={"": ["py.typed", "*.sh", "*.sha256", "templates/*.html"]},
)
