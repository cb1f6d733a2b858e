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
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#an-uncertain-operation
              action: retryledger ops list --state uncertain --step shop/charge
      - {eval_time: 22m, alertname: RetryledgerOperationUncertain}

  - name: on a server of release 1, the very first contradiction pages, and so does a later one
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
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#a-contradiction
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
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#an-agreement-is-breached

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
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#an-agreement-is-breached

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
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#rounds-end-without-a-result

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
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-ledger-is-unavailable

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
      - {eval_time: 6m, alertname: RetryledgerDatabaseErrors}
      - {eval_time: 7m, alertname: RetryledgerOverloaded}
      - {eval_time: 35m, alertname: RetryledgerCannotSweep}
      - eval_time: 50m
        alertname: RetryledgerDatabaseErrors
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: Requests fail in the database; the servers' logs have the cause
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-ledger-is-unavailable
      - eval_time: 50m
        alertname: RetryledgerOverloaded
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: The ledger refuses requests for want of room
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-ledger-is-overloaded
      - eval_time: 50m
        alertname: RetryledgerCannotSweep
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: Some records are damaged or from a newer release, so their deadlines are not applied
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#records-cannot-be-swept

  - name: a restart alone raises nothing, and an uncertain operation pages through it
    interval: 1m
    input_series:
      - series: retryledger_ready
        values: 1x9 stale 1x20
      - series: retryledger_uncertain_oldest_age_seconds{step="shop/charge"}
        values: 1000+60x9 stale 1660+60x20
    alert_rule_test:
      - {eval_time: 10m, alertname: RetryledgerUnavailable}
      - {eval_time: 11m, alertname: RetryledgerUnavailable}
      - eval_time: 10m
        alertname: RetryledgerOperationUncertain
        exp_alerts:
          - exp_labels: {severity: page, step: shop/charge}
            exp_annotations:
              summary: shop/charge has an uncertain operation that began over 15 minutes ago
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#an-uncertain-operation
              action: retryledger ops list --state uncertain --step shop/charge

  - name: servers that have vanished page, though others are ready
    interval: 1m
    input_series:
      - series: retryledger_ready{installation="eu"}
        values: 1x9 stale
      - series: retryledger_ready{installation="us"}
        values: 1x70
    alert_rule_test:
      - eval_time: 70m
        alertname: RetryledgerUnavailable
        exp_alerts:
          - exp_labels: {severity: page, installation: eu}
            exp_annotations:
              summary: No server is ready, so guarded work does not start
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-ledger-is-unavailable

  - name: so do servers that never answered
    interval: 1m
    input_series:
      - series: up{installation="eu", job="retryledger"}
        values: 0x5
      - series: up{installation="us", job="retryledger"}
        values: 1x5
      - series: retryledger_ready{installation="us", job="retryledger"}
        values: 1x5
      - series: up{installation="us", job="payments"}
        values: 0x5
    alert_rule_test:
      - eval_time: 5m
        alertname: RetryledgerUnavailable
        exp_alerts:
          - exp_labels: {severity: page, installation: eu, job: retryledger}
            exp_annotations:
              summary: No server is ready, so guarded work does not start
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-ledger-is-unavailable

  - name: and a Prometheus that scrapes no server
    interval: 1m
    input_series:
      - series: up{job="payments"}
        values: 1x5
    alert_rule_test:
      - eval_time: 5m
        alertname: RetryledgerUnavailable
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: No server is ready, so guarded work does not start
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-ledger-is-unavailable

  - name: a client that is cut off for long pages, and one that outlasts a restart does not
    interval: 1m
    input_series:
      - series: retryledger_sdk_outcomes_total{layer="orders", reason="ledger_unavailable"}
        values: 0+5x20
      - series: retryledger_sdk_outcomes_total{layer="payments", reason="ledger_unavailable"}
        values: 0x3 5 9x20
      - series: retryledger_sdk_outcomes_total{layer="payments", reason="payload_changed"}
        values: 0+5x20
      - series: retryledger_sdk_outcomes_total{layer="busy", reason="ledger_unavailable"}
        values: 0+5x20
      - series: retryledger_sdk_outcomes_total{layer="busy"}
        values: 0+1000x20
      - series: retryledger_sdk_outcomes_total{layer="depot", reason="unauthenticated"}
        values: 0x9 1x9
    alert_rule_test:
      - eval_time: 8m
        alertname: RetryledgerClientCutOff
        exp_alerts:
          - exp_labels: {severity: page, layer: orders}
            exp_annotations:
              summary: orders cannot use the ledger, so its guarded work does not start
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#a-client-cannot-use-the-ledger
      - eval_time: 10m
        alertname: RetryledgerClientRefused
        exp_alerts:
          - exp_labels: {severity: page, layer: depot, reason: unauthenticated}
            exp_annotations:
              summary: The guarded work of depot is refused as unauthenticated
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#a-client-cannot-use-the-ledger

  - name: a backlog of reports, a lost outcome and an unguarded request open tickets, and routine notes do not
    interval: 1m
    input_series:
      - series: retryledger_sdk_backlog_bytes{layer="payments"}
        values: 2000000x10
      - series: retryledger_sdk_backlog_bytes{layer="orders"}
        values: 5000x10
      - series: retryledger_sdk_reports_shed_total{layer="payments", kind="outcome"}
        values: 1+1x10
      - series: retryledger_sdk_reports_shed_total{layer="orders", kind="note"}
        values: 1+1x10
      - series: retryledger_sdk_unbound_requests_total{layer="payments", side="receiver"}
        values: 1+1x10
    alert_rule_test:
      - {eval_time: 4m, alertname: RetryledgerReportsWaiting}
      - eval_time: 6m
        alertname: RetryledgerReportsWaiting
        exp_alerts:
          - exp_labels: {severity: ticket, layer: payments}
            exp_annotations:
              summary: payments holds reports that the ledger has not taken, and a restart would lose them
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#reports-wait-or-were-dropped
      - eval_time: 6m
        alertname: RetryledgerReportsDropped
        exp_alerts:
          - exp_labels: {severity: ticket, layer: payments, kind: outcome}
            exp_annotations:
              summary: payments dropped a report of kind outcome that the ledger had not taken
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#reports-wait-or-were-dropped
      - eval_time: 6m
        alertname: RetryledgerRequestsUnguarded
        exp_alerts:
          - exp_labels: {severity: ticket, layer: payments, side: receiver}
            exp_annotations:
              summary: payments, as receiver, passed on a request with a key that fits no step
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#a-request-is-unguarded

  - name: parked and old messages alert from the first scrape, and through a relay's restart
    interval: 1m
    input_series:
      - series: retryledger_outbox_messages{destination="events", state="parked"}
        values: 1x4 stale _ 1x4 stale
      - series: retryledger_outbox_messages{destination="mail", state="pending"}
        values: 9x20
      - series: retryledger_outbox_oldest_age_seconds{destination="events", state="parked"}
        values: 1000+60x20
      - series: retryledger_outbox_oldest_age_seconds{destination="mail", state="pending"}
        values: 0+60x20
      - series: retryledger_outbox_readable
        values: 1x4 stale _ 1x30 stale
    alert_rule_test:
      - eval_time: 0m
        alertname: RetryledgerOutboxParked
        exp_alerts: &parked
          - exp_labels: {severity: ticket, destination: events}
            exp_annotations:
              summary: A message for events is parked, and waits for a person
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-outbox-does-not-drain
      - {eval_time: 6m, alertname: RetryledgerOutboxParked, exp_alerts: *parked}
      - {eval_time: 18m, alertname: RetryledgerOutboxParked}
      - {eval_time: 15m, alertname: RetryledgerOutboxStuck}
      - eval_time: 16m
        alertname: RetryledgerOutboxStuck
        exp_alerts:
          - exp_labels: {severity: ticket, destination: mail}
            exp_annotations:
              summary: A message for mail has waited for over 15 minutes
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-outbox-does-not-drain
      - {eval_time: 10m, alertname: RetryledgerOutboxUnread}
      - eval_time: 45m
        alertname: RetryledgerOutboxUnread
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: A relay cannot read the outbox, or no relay runs
              runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-outbox-does-not-drain
