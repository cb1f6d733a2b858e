# Every server reports the same uncertain operations, so take their max. Each
# event is counted by the one server that wrote it, so sum the counters.
groups:
  - name: retryledger-operations
    rules:
      # A counter first appears at 1, and increase() alone would miss that.
      - record: retryledger:findings:recent
        expr: |
          sum by (step, kind, layer, mode) (
            increase(retryledger_findings_total[10m]) > 0
            or (retryledger_findings_total unless last_over_time(retryledger_findings_total[1h] offset 10m))
          )

      # This gauge leaves out observed operations.
      - alert: RetryledgerOperationUncertain
        expr: max by (step) (retryledger_uncertain_oldest_age_seconds) > 900
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.step }} has an uncertain operation that began over 15 minutes ago"
          action: "retryledger ops list --state uncertain --step {{ $labels.step }}"

      - alert: RetryledgerContradiction
        expr: sum by (step) (retryledger:findings:recent{kind="contradiction", mode!="observe"})
        labels: {severity: page}
        annotations:
          summary: "Work on {{ $labels.step }} applied after a verdict said that it had not, so it may have run twice"

      - alert: RetryledgerAgreementBreached
        expr: retryledger:findings:recent{kind=~"passive_retry|undeclared_retry|payload_changed|no_permit|unguarded_receiver|unenforced_rerun"}
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.kind }} on {{ $labels.step }}, by layer {{ $labels.layer }}"

      - alert: RetryledgerRoundsFailing
        expr: |
          sum by (step) (rate(retryledger_rounds_ended_total{reason!~"settled|cancelled"}[5m]))
            / sum by (step) (rate(retryledger_rounds_ended_total[5m])) > 0.05
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "Over 5% of the rounds of {{ $labels.step }} end without a result"

  - name: retryledger-servers
    rules:
      - alert: RetryledgerUnavailable
        expr: absent(retryledger_ready == 1)
        for: 1m
        labels: {severity: page}
        annotations:
          summary: No server is ready, so guarded work does not start

      # A database that is read-only or full still answers pings.
      - alert: RetryledgerDatabaseErrors
        expr: sum(rate(retryledger_database_errors_total[1m])) > 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: Requests fail in the database; the servers' logs have the cause

      - alert: RetryledgerOverloaded
        expr: sum(rate(retryledger_overload_refusals_total[1m])) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: The ledger refuses requests for want of room

      - alert: RetryledgerCannotSweep
        expr: max(retryledger_unswept_operations) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: Some records are damaged or from a newer release, so their deadlines are not applied
