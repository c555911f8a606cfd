"""Installs ``configs/`` inside the package. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

configs = ["capo_jax.configs", *(f"capo_jax.configs.{name}" for name in find_packages("configs"))]

setup(
    packages=[*find_packages(include=["capo_jax*"]), *configs],
    package_dir={"capo_jax": "capo_jax", "capo_jax.configs": "configs"},
    package_data={"": ["py.typed", "*.sh", "*.sha256", "templates/*.html"]},
)
