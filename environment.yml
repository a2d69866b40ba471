# From the top of the checkout: micromamba create -f environment.yml
name: compile-explorer
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - anywidget>=0.9
  - cloudpickle>=3
  - cxx-compiler # Inductor's kernels for the CPU are C++.
  - filelock>=3.12
  - ipywidgets>=7.7.1
  - jupyterlab>=4.2
  - matplotlib-base>=3.8
  - numpy>=1.26
  - psutil>=5.9
  - pydantic>=2.12
  - python-rapidjson>=1.20
  - pytorch>=2.11
  - pyyaml>=6
  - rich>=13
  - transformers>=5.17,<6
  - typer>=0.12
  - pip
  - pip:
      - -e .
