# prometheus --config.file=examples/monitoring/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: retryledger
    # Every server's HTTP port. With TLS, add `scheme: https` and a tls_config.
    static_configs:
      - targets: ["127.0.0.1:7412"]
