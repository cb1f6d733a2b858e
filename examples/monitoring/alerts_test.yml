# promtool test rules examples/monitoring/alerts_test.yml
rule_files:
  - alerts.yml

tests:
  - name: an uncertain operation pages once, however many servers report it
    interval: 1m
    input_series:
      - series: retryledger_uncertain_oldest_age_seconds{instance="a", step="shop/charge"}
        values: 0+60x20 0x5
      - series: retryledger_uncertain_oldest_age_seconds{instance="b", step="shop/charge"}
        values: 0+60x20 0x5
    alert_rule_test:
      - {eval_time: 15m, alertname: RetryledgerOperationUncertain}
      - eval_time: 18m
        alertname: RetryledgerOperationUncertain
        exp_alerts:
          - exp_labels: {severity: page, step: shop/charge}
            exp_annotations:
              summary: shop/charge has an uncertain operation that began over 15 minutes ago
              action: retryledger ops list --state uncertain --step shop/charge
      - {eval_time: 22m, alertname: RetryledgerOperationUncertain}

  - name: the very first contradiction pages, and so does a later one
    interval: 1m
    input_series:
      - series: retryledger_findings_total{step="shop/charge", kind="contradiction", layer="payments"}
        values: _x5 1x25 2x5
    alert_rule_test:
      - {eval_time: 4m, alertname: RetryledgerContradiction}
      - eval_time: 6m
        alertname: RetryledgerContradiction
        exp_alerts: &contradiction
          - exp_labels: {severity: page, step: shop/charge}
            exp_annotations:
              summary: Work on shop/charge applied after a verdict said that it had not, so it may have run twice
      - {eval_time: 6m, alertname: RetryledgerAgreementBreached}
      - {eval_time: 25m, alertname: RetryledgerContradiction}
      - {eval_time: 33m, alertname: RetryledgerContradiction, exp_alerts: *contradiction}

  - name: nothing in observe mode pages, but a rerun after enforcing opens a ticket
    interval: 1m
    input_series:
      - series: retryledger_findings_total{step="shop/charge", kind="contradiction", layer="payments", mode="observe"}
        values: 1+1x20
      - series: retryledger_findings_total{step="shop/charge", kind="unenforced_rerun", layer="orders", mode="observe"}
        values: 1+1x20
    alert_rule_test:
      - {eval_time: 20m, alertname: RetryledgerContradiction}
      - eval_time: 20m
        alertname: RetryledgerAgreementBreached
        exp_alerts:
          - exp_labels: {severity: ticket, step: shop/charge, kind: unenforced_rerun, layer: orders, mode: observe}
            exp_annotations:
              summary: unenforced_rerun on shop/charge, by layer orders

  - name: a passive retry opens a ticket, and a late arrival does not
    interval: 1m
    input_series:
      - series: retryledger_findings_total{step="shop/charge", kind="passive_retry", layer="gateway"}
        values: 1+1x20
      - series: retryledger_findings_total{step="shop/charge", kind="late_arrival", layer="orders"}
        values: 1+1x20
    alert_rule_test:
      - eval_time: 20m
        alertname: RetryledgerAgreementBreached
        exp_alerts:
          - exp_labels: {severity: ticket, step: shop/charge, kind: passive_retry, layer: gateway}
            exp_annotations:
              summary: passive_retry on shop/charge, by layer gateway

  - name: a tenth of the rounds failing opens a ticket, and a hundredth does not
    interval: 1m
    input_series:
      - series: retryledger_rounds_ended_total{step="shop/charge", reason="settled"}
        values: 0+90x20
      - series: retryledger_rounds_ended_total{step="shop/charge", reason="attempts_spent"}
        values: 0+10x20
      - series: retryledger_rounds_ended_total{step="shop/ship", reason="settled"}
        values: 0+99x20
      - series: retryledger_rounds_ended_total{step="shop/ship", reason="budget_spent"}
        values: 0+1x20
    alert_rule_test:
      - eval_time: 15m
        alertname: RetryledgerRoundsFailing
        exp_alerts:
          - exp_labels: {severity: ticket, step: shop/charge}
            exp_annotations:
              summary: Over 5% of the rounds of shop/charge end without a result

  - name: one ready server is enough
    interval: 1m
    input_series:
      - series: retryledger_ready{instance="a"}
        values: 1 0x20
      - series: retryledger_ready{instance="b"}
        values: 1x9 stale
    alert_rule_test:
      - {eval_time: 9m, alertname: RetryledgerUnavailable}
      - eval_time: 12m
        alertname: RetryledgerUnavailable
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: No server is ready, so guarded work does not start

  - name: lasting trouble alerts, and a blip does not
    interval: 15s
    input_series:
      - series: retryledger_database_errors_total
        values: 0x3 5x40 5+5x200
      - series: retryledger_overload_refusals_total
        values: 0x3 5x40 5+5x200
      - series: retryledger_unswept_operations
        values: 0x3 5x4 0x36 5x200
    alert_rule_test:
      - {eval_time: 5m, alertname: RetryledgerDatabaseErrors}
      - {eval_time: 7m, alertname: RetryledgerOverloaded}
      - {eval_time: 35m, alertname: RetryledgerCannotSweep}
      - eval_time: 50m
        alertname: RetryledgerDatabaseErrors
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: Requests fail in the database; the servers' logs have the cause
      - eval_time: 50m
        alertname: RetryledgerOverloaded
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: The ledger refuses requests for want of room
      - eval_time: 50m
        alertname: RetryledgerCannotSweep
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: Some records are damaged or from a newer release, so their deadlines are not applied
