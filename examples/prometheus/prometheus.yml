global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: leat
    static_configs:
      - targets: ["leat-1:8081", "leat-2:8081"]
