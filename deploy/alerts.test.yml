# promtool test rules deploy/alerts.test.yml
# Each check lists every alert that fires at its time, so it also proves that the others are quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy deployment, with a slow upload and stray errors
    interval: 1m
    input_series:
      - { series: 'up{job="frostline"}', values: 1x300 }
      - { series: 'up{job="other"}', values: 0x300 }
      - { series: frostline_max_lag_seconds, values: 600x300 }
      - { series: frostline_oldest_unarchived_seconds, values: 0+60x10 0+60x14 600x274 }
      - { series: frostline_unarchived_bytes, values: 0+4e7x10 0+4e7x14 4e8x274 }
      - { series: frostline_pin_limit_bytes, values: 20e9x300 }
      - { series: frostline_pinned_bytes, values: 0x19 1e9x5 0x274 }
      - { series: frostline_pins_dropped_bytes_total, values: 0x300 }
      - { series: frostline_pins_held_open, values: 0x300 }
      - { series: frostline_short_retention_partitions, values: 0 3x9 0x289 }
      - { series: frostline_gap_offsets, values: 0x300 }
      - { series: frostline_divergences, values: 0x300 }
      - { series: frostline_damaged_batches_total, values: 0x300 }
      - { series: frostline_cache_damaged_total, values: 0x300 }
      - { series: 'frostline_read_errors_total{kind="damage"}', values: 0x300 }
      - { series: 'frostline_read_errors_total{kind="store"}', values: 0 1x299 }
      - { series: frostline_maintain_last_round_timestamp_seconds, values: 0+60x300 }
      - { series: frostline_maintain_errors_total, values: 0 1x299 }
      - { series: frostline_eviction_stalled_partitions, values: 0 1x19 0x279 }
      - { series: frostline_eviction_last_round_timestamp_seconds, values: 0+60x300 }
      - { series: frostline_cluster_metadata_saved_timestamp_seconds, values: 0+60x300 }
      - { series: frostline_cluster_partitions_without_sidecar, values: 0x300 }
      - { series: frostline_cluster_deletion_margin_seconds, values: 3600x300 }
      - { series: frostline_broker_disk_bytes, values: 1000x300 }
      - { series: frostline_broker_disk_free_bytes, values: 900-5x60 600x239 }
      - { series: frostline_unreconciled_partitions, values: 0 2x19 0x279 }
      - { series: 'frostline_group_retention_margin_seconds{group="behind"}', values: 600000-60x300 }
      - { series: 'frostline_group_lag_offsets{group="behind"}', values: 5000x300 }
      - { series: 'frostline_group_retention_margin_seconds{group="done"}', values: 0x300 }
      - { series: 'frostline_group_lag_offsets{group="done"}', values: 0x300 }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[5h])
        eval_time: 5h
        exp_samples: []

  - name: the store stops at minute 10, and the broker deletes from minute 40
    interval: 1m
    input_series:
      - { series: 'up{job="frostline"}', values: 1x120 }
      - { series: 'frostline_max_lag_seconds{log_dir="/data"}', values: 600x120 }
      - { series: 'frostline_oldest_unarchived_seconds{log_dir="/data"}', values: 0x9 0+60x110 }
      - { series: 'frostline_unarchived_bytes{log_dir="/data"}', values: 0x9 0+4e8x110 }
      - { series: 'frostline_pin_limit_bytes{log_dir="/data"}', values: 20e9x120 }
      - { series: 'frostline_pinned_bytes{log_dir="/data"}', values: 0x39 0+4e8x50 20e9x29 }
      - { series: frostline_pins_dropped_bytes_total, values: 0x90 4e8+4e8x29 }
      - { series: frostline_offload_errors_total, values: 0x9 0+8x110 }
      - { series: 'frostline_store_requests_total{operation="put",outcome="ok"}', values: 0+60x9 600x110 }
      - { series: 'frostline_store_requests_total{operation="put",outcome="error"}', values: _x10 8+8x110 }
    promql_expr_test:
      - { expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 15m, exp_samples: [] }
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="FrostlineStoreErrors"}', value: 1 }
      # Pins are at a quarter of their limit, and 37 minutes from it.
      - expr: *firing
        eval_time: 53m
        exp_samples:
          - { labels: '{alertname="FrostlineStoreErrors"}', value: 1 }
          - { labels: '{alertname="FrostlineOffloadErrors"}', value: 1 }
          - { labels: '{alertname="FrostlineBacklogOld"}', value: 1 }
          - { labels: '{alertname="FrostlinePinsNearLimit"}', value: 1 }
      - expr: *firing
        eval_time: 105m
        exp_samples:
          - { labels: '{alertname="FrostlineStoreErrors"}', value: 1 }
          - { labels: '{alertname="FrostlineOffloadErrors"}', value: 1 }
          - { labels: '{alertname="FrostlineBacklogOld"}', value: 1 }
          - { labels: '{alertname="FrostlinePinsNearLimit"}', value: 1 }
          - { labels: '{alertname="FrostlinePinsDropped"}', value: 1 }
    alert_rule_test:
      - alertname: FrostlineBacklogOld
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, log_dir: /data }
            exp_annotations:
              summary: Records in /data have waited 30m 0s for the archive.
              runbook: deploy/runbook.md#frostlinebacklogold

  - name: a busy store with rare errors, conflicts and missing objects, and a restart
    interval: 1m
    input_series:
      - { series: 'up{job="frostline"}', values: 1 1 0 0 1x56 }
      - { series: frostline_offload_errors_total, values: 0x5 1x24 2x29 }
      - { series: 'frostline_store_requests_total{operation="put",outcome="ok"}', values: 0+100x60 }
      - { series: 'frostline_store_requests_total{operation="put",outcome="error"}', values: 0+1x60 }
      - { series: 'frostline_store_requests_total{operation="put",outcome="conflict"}', values: 0+30x60 }
      - { series: 'frostline_store_requests_total{operation="get",outcome="missing"}', values: 0+30x60 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: [] }

  - name: loss and damage
    interval: 1m
    input_series:
      - { series: 'up{job="frostline",instance="a"}', values: 1x30 }
      - { series: 'up{job="frostline",instance="b"}', values: 1x9 0x20 }
      - { series: frostline_gap_offsets, values: 0x9 200x20 }
      - { series: frostline_pins_held_open, values: 3x30 }
      - { series: frostline_damaged_batches_total, values: 0x9 1x20 }
      - { series: 'frostline_read_errors_total{kind="damage"}', values: 0x9 1x20 }
      - { series: frostline_cache_damaged_total, values: 0x9 1x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="FrostlineDown"}', value: 1 }
          - { labels: '{alertname="FrostlineGap"}', value: 1 }
          - { labels: '{alertname="FrostlinePinsNotLinked"}', value: 1 }
          - { labels: '{alertname="FrostlineDamage"}', value: 2 }
          - { labels: '{alertname="FrostlineCacheDamage"}', value: 1 }

  - name: a divergence fires for an hour, and not again after a restart
    interval: 1m
    input_series:
      - { series: 'up{job="frostline"}', values: 1x240 }
      - { series: frostline_divergences, values: 0x9 1x109 0 1x78 2x40 }
    promql_expr_test:
      - { expr: *firing, eval_time: 20m, exp_samples: &diverged [{ labels: '{alertname="FrostlineDivergence"}', value: 1 }] }
      - { expr: 'count_over_time(ALERTS[2h])', eval_time: 195m, exp_samples: [] }
      - { expr: *firing, eval_time: 210m, exp_samples: *diverged }

  - name: maintenance stops, and a stopped group nears retention
    interval: 1m
    input_series:
      - { series: 'up{job="frostline"}', values: 1x240 }
      - { series: frostline_maintain_last_round_timestamp_seconds, values: 60x240 }
      - { series: frostline_maintain_errors_total, values: 0+1x240 }
      - { series: frostline_unreconciled_partitions, values: 2x240 }
      - { series: 'frostline_group_retention_margin_seconds{group="g",topic="t"}', values: 28800-60x240 }
      - { series: 'frostline_group_lag_offsets{group="g",topic="t"}', values: 5000x240 }
    promql_expr_test:
      - { expr: *firing, eval_time: 50m, exp_samples: [] }
      - expr: *firing
        eval_time: 4h
        exp_samples:
          - { labels: '{alertname="FrostlineMaintainStalled"}', value: 1 }
          - { labels: '{alertname="FrostlineMaintainErrors"}', value: 1 }
          - { labels: '{alertname="FrostlineUnreconciled"}', value: 1 }
          - { labels: '{alertname="FrostlineGroupNearRetention"}', value: 1 }

  - name: nothing is scraped at all
    interval: 1m
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="FrostlineDown"}', value: 1 }

  - name: every sidecar stops, and a topic's own retention is eight hours
    interval: 1m
    input_series:
      - { series: 'up{job="frostline"}', values: 1x240 }
      - { series: frostline_eviction_stalled_partitions, values: 0x14 8x225 }
      - { series: frostline_cluster_partitions_without_sidecar, values: 0x14 8x225 }
      - { series: frostline_cluster_deletion_margin_seconds, values: 28800-60x240 }
      - { series: frostline_broker_disk_bytes, values: 1000x240 }
      - { series: frostline_broker_disk_free_bytes, values: 800-2x240 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - { labels: '{alertname="FrostlineEvictionStalled"}', value: 1 }
          - { labels: '{alertname="FrostlineNoSidecar"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3h
        exp_samples:
          - { labels: '{alertname="FrostlineEvictionStalled"}', value: 1 }
          - { labels: '{alertname="FrostlineNoSidecar"}', value: 1 }
          - { labels: '{alertname="FrostlineBrokerWillDelete"}', value: 1 }
          - { labels: '{alertname="FrostlineBrokerDiskFilling"}', value: 1 }

  - name: the maintainer's login is refused
    interval: 1m
    input_series:
      - { series: 'up{job="frostline"}', values: 1x100 }
      - { series: frostline_eviction_stalled_partitions, values: 0x100 }
      - { series: frostline_eviction_last_round_timestamp_seconds, values: 0x100 }
      - { series: frostline_cluster_metadata_saved_timestamp_seconds, values: 0x100 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 100m
        exp_samples:
          - { labels: '{alertname="FrostlineEvictionStalled"}', value: 1 }
          - { labels: '{alertname="FrostlineMetadataNotSaved"}', value: 1 }

  - name: one certificate is renewed often, and the other's renewal is a bad file
    interval: 1m
    input_series:
      - { series: 'up{job="frostline"}', values: 1x100 }
      - { series: frostline_reload_failures, values: 0x9 1x90 }
      - { series: 'frostline_certificate_expiry_timestamp_seconds{certificate="server"}', values: 86400x100 }
      - { series: 'frostline_certificate_expiry_timestamp_seconds{certificate="issuer"}', values: 86400x29 90000x70 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 100m
        exp_samples:
          - { labels: '{alertname="FrostlineReloadFailing"}', value: 1 }
          - { labels: '{alertname="FrostlineCertificateExpiring"}', value: 1 }

  - name: a topic's retention is shortened under an offloader without pins
    interval: 1m
    input_series:
      - { series: 'up{job="frostline"}', values: 1x30 }
      - { series: frostline_short_retention_partitions, values: 0x9 3x20 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="FrostlineRetentionTooShort"}', value: 1 }
