# For Zensical, which `make docs` runs.
site_name: narrowbit
site_dir: build/site
use_directory_urls: false # so that the site opens from its files, with no server
exclude_docs: |
  /layer_docstrings.py
  __pycache__/

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections]

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.superfences
  - pymdownx.snippets: { base_path: [docs/tutorials, .], check_paths: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            extensions: [docs/layer_docstrings.py]
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - Installing: install.md
  - Choosing: choosing.md
  - Support and limits: support.md
  - Performance: performance.md
  - Tutorials:
      - tutorials/index.md
      - tutorials/dense.md
      - tutorials/recipes.md
      - tutorials/attention.md
      - tutorials/context-parallel.md
      - tutorials/experts.md
      - tutorials/collective-matmuls.md
      - tutorials/block.md
      - tutorials/gemma.md
  - Manual:
      - flax.md
      - any-model.md
      - frozen.md
      - checkpoints.md
      - finetuning.md
      - recipes.md
      - formats.md
      - state.md
      - fused.md
      - layers.md
      - loss.md
      - experts.md
      - attention.md
      - sharding.md
      - context-parallel.md
      - transformer-engine.md
      - api.md
  - Internals:
      - architecture.md
      - matmul.md
      - few-rows.md
      - glossary.md
