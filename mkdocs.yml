site_name: olmo-rl
theme: readthedocs
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences:
      relaxed_headers: true

hooks: [scripts/api_reference.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_toc_entry: false
            show_source: false
            docstring_style: null
            heading_level: 2
            filters: ["!^_"]

nav:
  - index.md
  - Your task: [data.md, verifiers.md, grading.md, sandbox.md, tools.md]
  - Your model: [models.md, sft.md, reward-models.md, olmo-core.md]
  - Your idea: [examples.md, algorithms.md, primitives.md, rollout-service.md, serve.md]
  - GPUs: [cluster.md, rehearse.md, doctor.md, learner.md, engines.md, open-instruct.md]
  - A run: [runs.md, guarantees.md, evaluation.md, metrics.md, report.md]
  - Reference: [config.md, api.md, performance.md, architecture.md]
