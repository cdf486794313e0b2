# Every replica reports the same cluster, hence max. Without the operator, spec is a rule file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: belay
  namespace: belay-system
spec:
  groups:
    - name: belay
      rules:
        - alert: BelayGuestDown
          expr: max by (belay_reason) (belay_blockers{belay_severity="Critical"}) > 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "A workload is down or has lost a disk: {{ $labels.belay_reason }}. Run kubectl belay status."
            runbook_url: https://github.com/belay-k8s/belay/blob/main/docs/runbook.md#belayguestdown
        - alert: BelayOperationStuck
          expr: max by (belay_reason) (belay_blockers{belay_severity="Stuck"}) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "An operation does not end: {{ $labels.belay_reason }}. Run kubectl belay status."
            runbook_url: https://github.com/belay-k8s/belay/blob/main/docs/runbook.md#belayoperationstuck
        - alert: BelayFencerNotTrusted
          expr: max by (belay_reason) (belay_blockers{belay_reason=~"PowerSource.*"}) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "A node could not be failed over: {{ $labels.belay_reason }}. Run kubectl belay status."
            runbook_url: https://github.com/belay-k8s/belay/blob/main/docs/runbook.md#belayfencernottrusted
        - alert: BelayStatusUnknown
          expr: absent(belay_blockers_oldest_age_seconds) or min(belay_status_age_seconds) > 900
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: No belay controller reports the cluster's state, so its other alerts cannot fire.
            runbook_url: https://github.com/belay-k8s/belay/blob/main/docs/runbook.md#belaystatusunknown
