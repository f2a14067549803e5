# Prometheus alert rules for `nvlink-sched metrics`. List this file under rule_files.
groups:
  - name: nvlink-sched
    rules:
      - alert: NVLinkHostDown
        expr: sum by (host, project, queue_job) (nvlink_sched_dead_host_servers) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} is down with servers of {{ $labels.project }}{{ with $labels.queue_job }}, job {{ . }}{{ end }}: {{ $value }}. See nvlink-sched host evacuate."

      - alert: NVLinkMaintenanceOrBookingAtRisk
        expr: nvlink_sched_findings{kind=~"window-failed|window-late|booking-at-risk"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Findings of the kind {{ $labels.kind }}: {{ $value }}. Run nvlink-sched audit."

      - alert: NVLinkServerSplit
        expr: nvlink_sched_split_servers > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Servers whose GPUs are not one NVLink group: {{ $value }}. Run nvlink-sched audit."

      - alert: NVLinkJobSplit
        expr: nvlink_sched_split_jobs > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Jobs that are in more than one NVLink clique: {{ $value }}. Run nvlink-sched audit."

      - alert: NVLinkDeviceFailed
        expr: nvlink_sched_failed_device_since_seconds > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.address }} on {{ $labels.host }} failed a guest's start, and is cordoned. Run nvlink-sched host show."

      - alert: NVLinkGPUMissing
        expr: nvlink_sched_missing_gpus > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPUs that have vanished from {{ $labels.host }}: {{ $value }}. Run nvlink-sched host show."

      # A host that loses all of its GPUs at once has none left to say so.
      - alert: NVLinkFleetShrank
        expr: sum(nvlink_sched_gpus) < sum(nvlink_sched_gpus offset 1h)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The fleet has fewer GPUs than an hour ago. Unless a host was removed, run nvlink-sched doctor.

      - alert: NVLinkAllocationFault
        expr: nvlink_sched_allocation_faults > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "GPU allocations of the kind {{ $labels.kind }}: {{ $value }}. Run nvlink-sched audit."

      - alert: NVLinkGPUsOffline
        expr: nvlink_sched_gpus{state="offline"} > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} GPUs that are offline, on down or disabled hosts in {{ $labels.zone }}: {{ $value }}."

      - alert: NVLinkFleetFragmented
        expr: nvlink_sched_flavor_stranded_gpus >= 16 and nvlink_sched_launchable_servers == 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.flavor }} does not fit in {{ $labels.zone }}, with {{ $value }} GPUs free. Try nvlink-sched defrag."

      - alert: NVLinkQueueStalled
        expr: nvlink_sched_queue_up == 0 or time() - nvlink_sched_queue_decided_seconds > 600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The queue does not decide, so no job starts and its holds stay. See its log.

      - alert: NVLinkQueueCleanupFailing
        expr: nvlink_sched_queue_failing_cleanups > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Servers of stopped jobs that still have their GPUs ({{ $labels.problem }}): {{ $value }}. See nvlink-sched queue show."

      - alert: NVLinkGPUsIdle
        expr: nvlink_sched_server_idle_seconds > 4 * 3600
        labels: {severity: info}
        annotations:
          summary: "Server {{ $labels.server_id }} of {{ $labels.project }} has not used its GPUs for {{ $value | humanizeDuration }}."

      - alert: NVLinkGPUHot
        expr: nvlink_sched_gpu_temperature_celsius >= 87
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Server {{ $labels.server_id }} reports {{ $value }} C on its GPU {{ $labels.gpu }}. Check its host's cooling."

      - alert: NVLinkGPUErrors
        expr: nvlink_sched_gpu_uncorrected_errors > 0
        labels: {severity: warning}
        annotations:
          summary: "A guest on {{ $labels.host }} has reported uncorrected GPU errors. See nvlink-sched host show."

      - alert: NVLinkReadStale
        expr: nvlink_sched_read_age_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The exporter cannot read the cloud, so its figures are old. Its log says why.

      - alert: NVLinkMetricsAbsent
        expr: absent(nvlink_sched_read_age_seconds)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No exporter reports, so no other NVLink alert can fire.
