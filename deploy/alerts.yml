groups:
  - name: hutch
    rules:
      - alert: HutchHighTaskFailureRate
        expr: >-
          sum by (instance) (rate(hutch_tasks_completed_total{status="failure"}[5m]))
          / sum by (instance) (rate(hutch_tasks_completed_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of tasks fail
          runbook_url: "{{ $externalLabels.hutch_docs }}/runbooks/high-failure-rate.md"

      - alert: HutchCriticalTaskFailureRate
        expr: >-
          sum by (instance) (rate(hutch_tasks_completed_total{status="failure"}[5m]))
          / sum by (instance) (rate(hutch_tasks_completed_total[5m])) > 0.25
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Over 25% of tasks fail
          runbook_url: "{{ $externalLabels.hutch_docs }}/runbooks/high-failure-rate.md"

      - alert: HutchTaskStuckInStaging
        expr: >-
          hutch_task_stage_oldest_seconds{stage="staging"} > 900
          or ignoring (stage, reason) increase(hutch_tasks_failed_total{stage="staging", reason="timeout"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A task has been staging for over 15 minutes
          runbook_url: "{{ $externalLabels.hutch_docs }}/runbooks/stuck-in-staging.md"

      - alert: HutchProvisioningFailures
        expr: >-
          increase(hutch_sandbox_provision_duration_seconds_count{status="failure"}[10m]) > 0
          or ignoring (status) hutch_runtime_circuits_open > 0
        labels: {severity: critical}
        annotations:
          summary: Sandboxes fail to start
          runbook_url: "{{ $externalLabels.hutch_docs }}/runbooks/provisioning-failures.md"

      - alert: HutchArtifactFailures
        expr: increase(hutch_artifact_collection_duration_seconds_count{status="failure"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A task's results could not be collected
          runbook_url: "{{ $externalLabels.hutch_docs }}/runbooks/artifact-failures.md"

      - alert: HutchTaskHang
        expr: increase(hutch_hangs_detected_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A task seems hung
          runbook_url: "{{ $externalLabels.hutch_docs }}/runbooks/hung-task.md"

      - alert: HutchStorageAlmostFull
        expr: hutch_storage_usage_percent > 85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Storage is over 85% full
          runbook_url: "{{ $externalLabels.hutch_docs }}/runbooks/storage-full.md"

      - alert: HutchStorageCritical
        expr: hutch_storage_usage_percent > 95
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Storage is over 95% full
          runbook_url: "{{ $externalLabels.hutch_docs }}/runbooks/storage-full.md"

      - alert: HutchPoolEmpty
        expr: hutch_sandbox_pools_empty > 0 unless hutch_drained == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A pool has been empty for 5 minutes
          runbook_url: "{{ $externalLabels.hutch_docs }}/runbooks/pool-empty.md"

      - alert: HutchDaemonDown
        expr: up{job="hutch"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The daemon does not answer
          runbook_url: "{{ $externalLabels.hutch_docs }}/runbooks/daemon-crash.md"

      - alert: HutchErrorBudgetFastBurn
        # Nobody should be woken for what users cancel or agents get wrong. tasks_by_hutch has the rest.
        expr: hutch_slo_budget_burnt_ratio{period="1h", slo!="tasks"} > 0.10
        labels: {severity: critical}
        annotations:
          summary: Over 10% of an error budget has gone in an hour
          runbook_url: "{{ $externalLabels.hutch_docs }}/runbooks/error-budget.md"

      - alert: HutchErrorBudgetBurn
        expr: hutch_slo_budget_burnt_ratio{period="6h"} > 0.25
        labels: {severity: warning}
        annotations:
          summary: Over 25% of an error budget has gone in 6 hours
          runbook_url: "{{ $externalLabels.hutch_docs }}/runbooks/error-budget.md"

      - alert: HutchErrorBudgetSlowBurn
        expr: hutch_slo_budget_burnt_ratio{period="3d"} > 0.50
        labels: {severity: info}
        annotations:
          summary: Over 50% of an error budget has gone in 3 days
          runbook_url: "{{ $externalLabels.hutch_docs }}/runbooks/error-budget.md"
