# One copy of these rules serves every installation that a Prometheus scrapes. Each
# rule keeps the target labels installation, namespace and job apart.
#
# increase() misses what a counter counted before its first scrape, as after a restart.
# So a :recent rule takes the whole value of a counter that is younger than its window.
#
# A gauge is read through last_over_time, so that a restart neither ends nor repeats its alert.
groups:
  - name: retryledger-operations
    rules:
      - record: retryledger:findings:recent
        expr: |
          sum by (installation, namespace, job, step, kind, layer, mode) (
            (last_over_time(retryledger_findings_total[10m])
              and last_over_time(retryledger_findings_counter_age_seconds[10m]) < 600)
            or increase(retryledger_findings_total[10m]) > 0
            # A server of release 1 gives no age, so a series that is new must do.
            or (retryledger_findings_total
              unless retryledger_findings_counter_age_seconds
              unless last_over_time(retryledger_findings_total[1h] offset 10m))
          ) > 0

      - record: retryledger:rounds_ended:recent
        expr: |
          sum by (installation, namespace, job, step, reason) (
            (last_over_time(retryledger_rounds_ended_total[5m])
              and last_over_time(retryledger_rounds_ended_counter_age_seconds[5m]) < 300)
            or increase(retryledger_rounds_ended_total[5m])
          ) > 0

      # Every server reports the same operations, and leaves out observed ones.
      - alert: RetryledgerOperationUncertain
        expr: max by (installation, namespace, job, step) (last_over_time(retryledger_uncertain_oldest_age_seconds[5m])) > 900
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.step }} has an uncertain operation that began over 15 minutes ago"
          action: "retryledger ops list --state uncertain --step {{ $labels.step }}"
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#an-uncertain-operation

      - alert: RetryledgerContradiction
        expr: sum by (installation, namespace, job, step) (retryledger:findings:recent{kind="contradiction", mode!="observe"})
        labels: {severity: page}
        annotations:
          summary: "Work on {{ $labels.step }} applied after a verdict said that it had not, so it may have run twice"
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#a-contradiction

      - alert: RetryledgerAgreementBreached
        expr: retryledger:findings:recent{kind=~"passive_retry|undeclared_retry|payload_changed|no_permit|unguarded_receiver|unenforced_rerun"}
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.kind }} on {{ $labels.step }}, by layer {{ $labels.layer }}"
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#an-agreement-is-breached

      - alert: RetryledgerRoundsFailing
        expr: |
          sum by (installation, namespace, job, step) (retryledger:rounds_ended:recent{reason!~"settled|cancelled"})
            / sum by (installation, namespace, job, step) (retryledger:rounds_ended:recent) > 0.05
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "Over 5% of the rounds of {{ $labels.step }} end without a result"
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#rounds-end-without-a-result

  - name: retryledger-servers
    rules:
      - record: retryledger:database_errors:recent
        expr: |
          sum by (installation, namespace, job) (
            (last_over_time(retryledger_database_errors_total[2m])
              and last_over_time(retryledger_database_errors_counter_age_seconds[2m]) < 120)
            or increase(retryledger_database_errors_total[2m])
          ) > 0

      - record: retryledger:overload_refusals:recent
        expr: |
          sum by (installation, namespace, job) (
            (last_over_time(retryledger_overload_refusals_total[2m])
              and last_over_time(retryledger_overload_refusals_counter_age_seconds[2m]) < 120)
            or increase(retryledger_overload_refusals_total[2m])
          ) > 0

      # It is 0 for servers that have vanished in the last day, or have never answered.
      - record: retryledger:ready:max
        expr: |
          max by (installation, namespace, job) (retryledger_ready)
            or 0 * max by (installation, namespace, job) (last_over_time(retryledger_ready[1d]) or up{job="retryledger"})

      - alert: RetryledgerUnavailable
        expr: retryledger:ready:max == 0 or absent(retryledger:ready:max)
        for: 1m
        labels: {severity: page}
        annotations:
          summary: No server is ready, so guarded work does not start
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-ledger-is-unavailable

      - alert: RetryledgerDatabaseErrors
        expr: retryledger:database_errors:recent
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Requests fail in the database; the servers' logs have the cause
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-ledger-is-unavailable

      - alert: RetryledgerOverloaded
        expr: retryledger:overload_refusals:recent
        for: 5m
        labels: {severity: page}
        annotations:
          summary: The ledger refuses requests for want of room
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-ledger-is-overloaded

      - alert: RetryledgerCannotSweep
        expr: max by (installation, namespace, job) (last_over_time(retryledger_unswept_operations[5m])) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: Some records are damaged or from a newer release, so their deadlines are not applied
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#records-cannot-be-swept

  - name: retryledger-clients
    rules:
      - record: retryledger:sdk_outcomes:recent
        expr: |
          sum by (installation, namespace, job, layer, reason) (
            (last_over_time(retryledger_sdk_outcomes_total[2m])
              and last_over_time(retryledger_sdk_outcomes_counter_age_seconds[2m]) < 120)
            or increase(retryledger_sdk_outcomes_total[2m])
          ) > 0

      - record: retryledger:sdk_reports_shed:recent
        expr: |
          sum by (installation, namespace, job, layer, kind) (
            (last_over_time(retryledger_sdk_reports_shed_total[10m])
              and last_over_time(retryledger_sdk_reports_shed_counter_age_seconds[10m]) < 600)
            or increase(retryledger_sdk_reports_shed_total[10m])
          ) > 0

      - record: retryledger:sdk_unbound_requests:recent
        expr: |
          sum by (installation, namespace, job, layer, side) (
            (last_over_time(retryledger_sdk_unbound_requests_total[10m])
              and last_over_time(retryledger_sdk_unbound_requests_counter_age_seconds[10m]) < 600)
            or increase(retryledger_sdk_unbound_requests_total[10m])
          ) > 0

      # A caller that hangs up before the ledger answers has this reason too, and a busy service always has a few.
      - alert: RetryledgerClientCutOff
        expr: |
          sum by (installation, namespace, job, layer) (retryledger:sdk_outcomes:recent{reason="ledger_unavailable"})
            > 0.01 * sum by (installation, namespace, job, layer) (retryledger:sdk_outcomes:recent)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.layer }} cannot use the ledger, so its guarded work does not start"
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#a-client-cannot-use-the-ledger

      - alert: RetryledgerClientRefused
        expr: retryledger:sdk_outcomes:recent{reason=~"unauthenticated|forbidden|client_too_old|missing_key"}
        labels: {severity: page}
        annotations:
          summary: "The guarded work of {{ $labels.layer }} is refused as {{ $labels.reason }}"
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#a-client-cannot-use-the-ledger

      # A busy client always has a few reports on their way.
      - alert: RetryledgerReportsWaiting
        expr: max by (installation, namespace, job, layer) (retryledger_sdk_backlog_bytes) > 2^20
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.layer }} holds reports that the ledger has not taken, and a restart would lose them"
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#reports-wait-or-were-dropped

      - alert: RetryledgerReportsDropped
        expr: retryledger:sdk_reports_shed:recent{kind!="note"}
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.layer }} dropped a report of kind {{ $labels.kind }} that the ledger had not taken"
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#reports-wait-or-were-dropped

      - alert: RetryledgerRequestsUnguarded
        expr: retryledger:sdk_unbound_requests:recent
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.layer }}, as {{ $labels.side }}, passed on a request with a key that fits no step"
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#a-request-is-unguarded

  - name: retryledger-outbox
    rules:
      - alert: RetryledgerOutboxParked
        expr: max by (installation, namespace, job, destination) (last_over_time(retryledger_outbox_messages{state="parked"}[5m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: "A message for {{ $labels.destination }} is parked, and waits for a person"
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-outbox-does-not-drain

      - alert: RetryledgerOutboxStuck
        expr: max by (installation, namespace, job, destination) (last_over_time(retryledger_outbox_oldest_age_seconds{state="pending"}[5m])) > 900
        labels: {severity: ticket}
        annotations:
          summary: "A message for {{ $labels.destination }} has waited for over 15 minutes"
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-outbox-does-not-drain

      # The other two are silent then.
      - alert: RetryledgerOutboxUnread
        expr: |
          min by (installation, namespace, job) (retryledger_outbox_readable) == 0
            or (
              max by (installation, namespace, job) (last_over_time(retryledger_outbox_readable[1d]))
                unless on (installation, namespace, job) retryledger_outbox_readable
            )
        for: 5m
        labels: {severity: page}
        annotations:
          summary: A relay cannot read the outbox, or no relay runs
          runbook_url: https://github.com/retryledger/retryledger/blob/main/docs/runbook.md#the-outbox-does-not-drain
