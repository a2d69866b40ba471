"""The explorer in real JupyterLab and Notebook 7. scripts/colab_versions.py runs these on Colab's versions too."""
