# Prometheus alert rules. The name of the scrape job must contain "frostline".
groups:
  - name: frostline
    rules:
      - alert: FrostlineDown
        expr: up{job=~".*frostline.*"} == 0 or absent(up{job=~".*frostline.*"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: >-
            Prometheus cannot scrape {{ or $labels.instance "any Frostline process" }}.
          runbook: deploy/runbook.md#frostlinedown

      - alert: FrostlineBacklogOld
        # Ten minutes leave room for a takeover and a large upload.
        expr: frostline_oldest_unarchived_seconds > frostline_max_lag_seconds + 600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            Records in {{ $labels.log_dir }} have waited {{ $value | humanizeDuration }} for the archive.
          runbook: deploy/runbook.md#frostlinebacklogold

      - alert: FrostlinePinsNearLimit
        # Most of the way there, or due there within an hour.
        expr: |
          frostline_pinned_bytes / (frostline_pin_limit_bytes > 0) > 0.7
          or (frostline_pinned_bytes / frostline_pin_limit_bytes > 0.1
            and predict_linear(frostline_pinned_bytes[10m], 3600) > frostline_pin_limit_bytes)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: >-
            Pins for {{ $labels.log_dir }} fill {{ $value | humanizePercentage }} of their room.
          runbook: deploy/runbook.md#frostlinepinsnearlimit

      - alert: FrostlinePinsDropped
        expr: increase(frostline_pins_dropped_bytes_total[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ $labels.instance }} gave up records that were not archived yet.
          runbook: deploy/runbook.md#frostlinepinsdropped

      - alert: FrostlinePinsNotLinked
        expr: frostline_pins_held_open > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            Pins for {{ $labels.log_dir }} are not hard links, so a restart would lose them.
          runbook: deploy/runbook.md#frostlinepinsnotlinked

      - alert: FrostlineRetentionTooShort
        expr: frostline_short_retention_partitions > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            The brokers could clean up {{ $value }} partitions before {{ $labels.instance }} fetches them.
          runbook: deploy/runbook.md#frostlineretentiontooshort

      - alert: FrostlineGap
        expr: frostline_gap_offsets > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: >-
            The archive lacks {{ $value }} offsets of partitions in {{ $labels.log_dir }}.
          runbook: deploy/runbook.md#frostlinegap

      - alert: FrostlineDivergence
        # Manifests keep their divergences, so only a rise is news, and not a restart's return from 0.
        expr: |
          frostline_divergences
            > (max_over_time(frostline_divergences[1d] offset 1h) or 0 * frostline_divergences)
        labels: { severity: warning }
        annotations:
          summary: >-
            A newer leader replaced archived records of a partition in {{ $labels.log_dir }}.
          runbook: deploy/runbook.md#frostlinedivergence

      - alert: FrostlineStoreErrors
        expr: |
          sum without (operation, outcome) (rate(frostline_store_requests_total{outcome="error"}[5m]))
            / sum without (operation, outcome) (rate(frostline_store_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the store requests from {{ $labels.instance }} fail.
          runbook: deploy/runbook.md#frostlinestoreerrors

      - alert: FrostlineOffloadErrors
        expr: rate(frostline_offload_errors_total[5m]) > 0
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: >-
            The offloader {{ $labels.instance }} keeps failing on some partition.
          runbook: deploy/runbook.md#frostlineoffloaderrors

      - alert: FrostlineDamage
        expr: |
          increase(frostline_damaged_batches_total[1h]) > 0
          or increase(frostline_read_errors_total{kind="damage"}[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ $labels.instance }} met damaged bytes {{ if $labels.kind }}in the bucket{{ else }}on the broker's disk{{ end }}.
          runbook: deploy/runbook.md#frostlinedamage

      - alert: FrostlineCacheDamage
        expr: increase(frostline_cache_damaged_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: >-
            The disk cache of {{ $labels.instance }} returned damaged bytes.
          runbook: deploy/runbook.md#frostlinecachedamage

      - alert: FrostlineMaintainStalled
        expr: time() - frostline_maintain_last_round_timestamp_seconds > 3 * 3600
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.instance }} has finished no round of maintenance for three hours.
          runbook: deploy/runbook.md#frostlinemaintainstalled

      - alert: FrostlineMaintainErrors
        expr: increase(frostline_maintain_errors_total[1h]) > 0
        for: 2h
        labels: { severity: warning }
        annotations:
          summary: >-
            Maintenance on {{ $labels.instance }} keeps failing on some partition.
          runbook: deploy/runbook.md#frostlinemaintainerrors

      - alert: FrostlineEvictionStalled
        expr: |
          frostline_eviction_stalled_partitions > 0
          or time() - frostline_eviction_last_round_timestamp_seconds > 3600
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.instance }} cannot evict some records, so the brokers' disks keep them.
          runbook: deploy/runbook.md#frostlineevictionstalled

      - alert: FrostlineBrokerDiskFilling
        # Nearly full, or half full and due to be full within six hours.
        expr: |
          frostline_broker_disk_free_bytes / frostline_broker_disk_bytes < 0.15
          or (frostline_broker_disk_free_bytes / frostline_broker_disk_bytes < 0.5
            and predict_linear(frostline_broker_disk_free_bytes[1h], 6 * 3600) < 0)
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: >-
            The disk of {{ $labels.log_dir }} on broker {{ $labels.broker }} has {{ $value | humanizePercentage }} free.
          runbook: deploy/runbook.md#frostlinebrokerdiskfilling

      - alert: FrostlineNoSidecar
        expr: frostline_cluster_partitions_without_sidecar > 0
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: >-
            No sidecar is archiving {{ $value }} partitions.
          runbook: deploy/runbook.md#frostlinenosidecar

      - alert: FrostlineBrokerWillDelete
        expr: |
          frostline_cluster_deletion_margin_seconds < 6 * 3600
          and frostline_cluster_partitions_without_sidecar > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: >-
            In {{ $value | humanizeDuration }}, a broker's own retention takes records that are not archived.
          runbook: deploy/runbook.md#frostlinebrokerwilldelete

      - alert: FrostlineMetadataNotSaved
        expr: time() - frostline_cluster_metadata_saved_timestamp_seconds > 1800
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.instance }} has not saved the cluster's topics, ACLs or groups for {{ $value | humanizeDuration }}.
          runbook: deploy/runbook.md#frostlinemetadatanotsaved

      - alert: FrostlineUnreconciled
        expr: frostline_unreconciled_partitions > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $value }} compacted partitions may hold keys that the broker has deleted.
          runbook: deploy/runbook.md#frostlineunreconciled

      - alert: FrostlineGroupNearRetention
        expr: |
          frostline_group_retention_margin_seconds < 6 * 3600
          and frostline_group_lag_offsets > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: >-
            In {{ $value | humanizeDuration }}, retention takes records of {{ $labels.topic }} that {{ $labels.group }} has not read.
          runbook: deploy/runbook.md#frostlinegroupnearretention

      - alert: FrostlineReloadFailing
        expr: frostline_reload_failures > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.instance }} cannot load its changed certificates, users or config.
          runbook: deploy/runbook.md#frostlinereloadfailing

      - alert: FrostlineCertificateExpiring
        expr: |
          frostline_certificate_expiry_timestamp_seconds - time() < 7 * 86400
          and changes(frostline_certificate_expiry_timestamp_seconds[7d]) == 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: >-
            The {{ $labels.certificate }} certificate of {{ $labels.instance }} expires in {{ $value | humanizeDuration }}.
          runbook: deploy/runbook.md#frostlinecertificateexpiring
