# The tools come from the project's own environment, so their versions are the locked ones.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
      - id: manifests
        name: the manifests and the values schema follow the chart (needs helm)
        entry: make manifests
        language: system
        files: ^(deploy/helm/|deploy/generate\.py|nri_plugin/model/config\.py)
        pass_filenames: false
