# scripts/docs builds the manual from this file.
site_name: Milepost
site_description: Pretrain language models on machines that can vanish.
strict: true
use_directory_urls: false  # so that the site also opens from the disk

theme:
  name: material
  font: false  # The default fonts would be fetched from Google.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [scripts/docs_hooks.py]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_toc_entry: false
            show_if_no_docstring: true
            show_source: false
            show_bases: false
            show_labels: false
            separate_signature: true
            show_signature_annotations: true
            inherited_members: true
            members_order: [__all__, source]
            filters: ["!^_", "!^(format_version|model_config|replace)$"]  # what every record inherits

nav:
  - Home: index.md
  - Tutorial:
      - tutorial/first-run.md
  - Guides:
      - guides/data.md
      - guides/model.md
      - guides/budget.md
      - guides/choosing.md
      - guides/own-network.md
      - guides/pretrained.md
      - guides/chat.md
      - guides/stages.md
      - guides/chat-model.md
      - guides/own-field.md
      - guides/other-language.md
      - guides/gpus.md
      - guides/machines.md
      - guides/unattended.md
      - guides/divergence.md
      - guides/diagnose.md
      - guides/limits.md
      - guides/changing.md
      - guides/sweeps.md
      - guides/evaluation.md
      - guides/reports.md
      - guides/export.md
      - guides/storage.md
      - guides/prefect.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/config.md
      - reference/amendments.md
      - reference/stages.md
      - reference/data.md
      - reference/tokenizers.md
      - reference/networks.md
      - reference/models.md
      - reference/hardware.md
      - reference/estimates.md
      - reference/stores.md
      - reference/metrics.md
      - reference/layers.md
      - reference/health.md
      - reference/faults.md
      - reference/benchmarks.md
      - glossary.md
  - How it works:
      - how-it-works/pipeline.md
      - how-it-works/data.md
      - how-it-works/goodput.md
      - how-it-works/store.md
  - The project:
      - changelog.md
      - contributing.md
