# prometheus --config.file=examples/monitoring/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

# Give all that uses one ledger the same installation.
scrape_configs:
  - job_name: retryledger
    # Every server's HTTP port. With TLS, add `scheme: https` and a tls_config.
    static_configs:
      - targets: ["127.0.0.1:7412"]
        labels: {installation: main}

  - job_name: payments
    # A service with the SDK's or an outbox's metrics, or a proxy's --metrics address.
    static_configs:
      - targets: ["127.0.0.1:9464"]
        labels: {installation: main}
