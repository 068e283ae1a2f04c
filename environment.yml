# From the project's root: conda env create -f environment.yml (or micromamba create -f).
# The dependencies are listed once, in pyproject.toml.
name: instep
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - pip
  - pip:
      - --editable .
