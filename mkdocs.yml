site_name: Inflight
site_description: Asynchronous RL post-training for language models
use_directory_urls: false # So that site/index.html also works without a server.

theme:
  name: mkdocs
  highlightjs: false # It would be fetched from a CDN.

exclude_docs: |
  *.py
  __pycache__/

markdown_extensions:
  - toc:
      permalink: true

# `mkdocs build --strict` fails on any warning.
validation:
  nav:
    omitted_files: warn
    not_found: warn
    absolute_links: warn
  links:
    not_found: warn
    anchors: warn
    absolute_links: warn
    unrecognized_links: warn

nav:
  - Start:
      - Overview: index.md
      - Install: install.md
      - Tutorial: tutorial.md
      - Use it from Python: python.md
      - Migrate from verl or TRL: migrating.md
      - Bring your own rewards: bring-your-own.md
  - Guides:
      - Recipes: recipes.md
      - Models: models.md
      - Data: data.md
      - Graders: graders.md
      - Checkers: checkers.md
      - Plugins: plugins.md
      - Agents: agents.md
      - Harnesses: harnesses.md
      - Harbor tasks: harbor.md
      - Sandbox: sandbox.md
      - Algorithms: algorithms.md
      - Staleness: staleness.md
      - Sampling: sampling.md
      - Trying an idea: research.md
      - Experiments: experiments.md
      - Stages and pipelines: stages.md
      - Training methods: methods.md
      - Evaluation: evaluation.md
      - Debugging: debugging.md
      - Learner: learner.md
      - Mixtures of experts: experts.md
      - GPUs: gpu.md
      - Sizing a run: planning.md
      - Scaling: scaling.md
      - Clusters: cluster.md
      - Object storage: storage.md
      - Fault tolerance: faults.md
      - Reports: report.md
      - Monitoring: monitoring.md
      - Serving: serving.md
      - Harness tuning: tuning.md
  - Reference:
      - Recipe keys: keys.md
      - Python API: api.md
      - Commands: commands.md
      - Runs and their files: runs.md
      - Performance: performance.md
  - Internals:
      - Architecture: architecture.md
