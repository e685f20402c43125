global:
  scrape_interval: 10s
  evaluation_interval: 30s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: inflight
    file_sd_configs:
      - files: [/runs/.targets/*.json]
        refresh_interval: 10s  # A shared file system sends no notice of changes.
