# Example alert rules for Prometheus. The thresholds are a start: fit them to your traffic.
# They take each job whose name starts with "floodmark" for one cluster.

groups:
  - name: floodmark
    rules:
      - alert: FloodmarkPartitionsOffline
        expr: max by (job) (floodmark_cluster_offline_partitions) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: Partitions have no leader, and can be neither read nor written.
          description: Start the brokers that the log names as eligible.

      - alert: FloodmarkPartitionsBelowMinimum
        expr: max by (job) (floodmark_cluster_under_min_isr_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Partitions have too few replicas in sync, and refuse writes.
          description: Bring back the brokers that have left the ISR.

      - alert: FloodmarkPartitionsUnderReplicated
        expr: max by (job) (floodmark_cluster_under_replicated_partitions) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Partitions have had a replica out of sync for ten minutes.
          description: Restart no other broker until `floodmark brokers list` shows none out of sync.

      - alert: FloodmarkBrokerDown
        expr: max by (job) (floodmark_cluster_brokers{state="down"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A broker of the cluster is down.
          description: Start it, or drain and remove it.

      - alert: FloodmarkScrapeFailing
        expr: up{job=~"floodmark.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A broker does not answer scrapes.
          description: If no broker answers, the other alerts are blind.

      - alert: FloodmarkNoController
        expr: sum by (job) (floodmark_controller) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No broker is the controller, so no leader can be replaced.
          description: Check the metadata store.

      - alert: FloodmarkStoreUnreachable
        expr: increase(floodmark_metadata_store_errors_total[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A broker cannot follow the metadata store.
          description: Bring the store back. Until then, one more failure stops partitions.

      - alert: FloodmarkStoreFull
        expr: floodmark_metadata_store_full == 1
        labels: {severity: critical}
        annotations:
          summary: The metadata store is out of space, so no leader can be replaced.
          description: >-
            For etcd, run `etcdctl compact`, `etcdctl defrag` and `etcdctl alarm disarm`.
            For the embedded store, make room on its disk.

      # A broker that has just come back may make the election before it is first scraped, and
      # increase() alone misses a series that begins above 0.
      - alert: FloodmarkUncleanElection
        expr: |
          sum by (job) (
            increase(floodmark_elections_total{kind="unclean"}[1h]) > 0
            or (floodmark_elections_total{kind="unclean"} > 0
              unless floodmark_elections_total{kind="unclean"} offset 1h)
          ) > 0
        labels: {severity: critical}
        annotations:
          summary: A replica that was out of sync was elected, and acknowledged records may be lost.
          description: The log names the partitions.

      - alert: FloodmarkLongestLogElection
        expr: |
          sum by (job) (
            increase(floodmark_elections_total{kind="longest_log"}[1h]) > 0
            or (floodmark_elections_total{kind="longest_log"} > 0
              unless floodmark_elections_total{kind="longest_log"} offset 1h)
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: Every replica of a partition may have lost data, and the longest log was elected.
          description: A power cut on all brokers can cause this with no loss. Otherwise check the disks.

      - alert: FloodmarkIsrFlapping
        expr: sum by (job) (changes(floodmark_isr_changes_total{kind="shrink"}[30m])) > 8
        labels: {severity: warning}
        annotations:
          summary: Replicas keep falling out of sync.
          description: The log names the broker. Check its disk, network and load.

      - alert: FloodmarkCorruptReplica
        expr: floodmark_corrupt_replicas > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A replica is corrupt and has not healed.
          description: Its broker's log names the file. If it is the only copy, run `floodmark log repair`.

      - alert: FloodmarkDiskFull
        expr: floodmark_disk_full == 1
        labels: {severity: critical}
        annotations:
          summary: A broker's disk is full, and it refuses writes.
          description: Make room, or lower retention.

      - alert: FloodmarkDiskFillingUp
        expr: |
          floodmark_disk_free_bytes / floodmark_disk_size_bytes < 0.1
          or predict_linear(floodmark_disk_free_bytes[1h], 4 * 3600) < 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A broker's disk is over 90% full, or will be full within four hours.
          description: Make room, lower retention, or move partitions.

      - alert: FloodmarkUnreadDataKept
        expr: floodmark_unread_kept_bytes > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Data is kept past seven days, as a group has not read it.
          description: The console and the log name the group. Let it catch up, or delete it.

      - alert: FloodmarkUnreadDataDeleted
        expr: increase(floodmark_unread_deleted_bytes_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: A disk is over 80% full, so data that a group had not read was deleted.
          description: The log names the offsets and the group. Make room, or move partitions.

      - alert: FloodmarkSlowSyncs
        expr: |
          histogram_quantile(
            0.99, rate(floodmark_sync_duration_seconds_bucket{file="journal"}[5m])
          ) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One journal sync in a hundred takes over 250 ms.
          description: Every acknowledgement waits for these. Check the disk.

      - alert: FloodmarkEventLoopBusy
        expr: histogram_quantile(0.9, rate(floodmark_event_loop_lag_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A broker's event loop is often over 100 ms late.
          description: A broker uses one core. Add brokers, or have clients send larger batches.

      - alert: FloodmarkGroupFallingBehind
        expr: |
          max by (job, group, topic) (floodmark_group_lag_records) > 10000
          and max by (job, group, topic) (deriv(floodmark_group_lag_records[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A group is over 10,000 records behind, and losing ground.
          description: See `floodmark groups describe`.

      - alert: FloodmarkGroupMissedRecords
        expr: max by (job, group, topic) (floodmark_group_deleted_records) > 0
        labels: {severity: critical}
        annotations:
          summary: Records were deleted before a group had read them.
          description: See `floodmark groups describe`. Reset the group, or delete it if it is unused.

      - alert: FloodmarkGroupLagUnknown
        expr: sum by (job) (floodmark_group_lags_omitted) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The lag of some groups is not reported, so no other alert watches them.
          description: The console lists them first. Look for an offset that is past the end.

      # Jobs await their letters for a moment all the time, so it takes a queue that stands still.
      - alert: FloodmarkQueueLettersNotWritten
        expr: |
          max by (job, group, topic) (min_over_time(floodmark_queue_archiving_records[5m])) > 0
          and max by (job, group, topic) (resets(floodmark_queue_archiving_records[5m])) == 0
          and max by (job, group, topic) (delta(floodmark_queue_oldest_age_seconds[5m])) > 0.9 * 300 < 1.1 * 300
        labels: {severity: critical}
        annotations:
          summary: A queue's dead letters cannot be written, and enough failed jobs will stop it.
          description: The log of the partition's leader has the cause and the remedy.

      # An age that grows as fast as the clock is one job's. That of a backlog which moves grows
      # more slowly, and it leaps when old jobs arrive or the queue is moved back.
      - alert: FloodmarkQueueStalled
        expr: |
          max by (job, group, topic) (delta(floodmark_queue_oldest_age_seconds[10m])) > 0.95 * 600 < 1.05 * 600
          and on (job, group) max by (job, group) (floodmark_queue_members) > 0
          unless max by (job, group, topic) (min_over_time(floodmark_queue_archiving_records[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The same job has been a queue's oldest for 15 minutes.
          description: See `floodmark groups describe`, and look for a handler or a transaction that hangs.

      - alert: FloodmarkQueueHasNoMembers
        expr: |
          max by (job, group) (floodmark_queue_members) == 0
          and max by (job, group) (floodmark_queue_waiting_records + floodmark_queue_in_flight_records) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A queue has jobs and no members.
          description: Start a worker, or delete the queue if it is unused.

      - alert: FloodmarkQueueDeadLetters
        expr: sum by (job) (increase(floodmark_queue_records_total{event="dead_lettered"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Jobs have become dead letters.
          description: The console names the topic. Mend the cause, and run `floodmark dlq replay`.

      - alert: FloodmarkQueueJobsDeleted
        expr: sum by (job) (increase(floodmark_queue_records_total{event="deleted"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: Jobs were deleted before their queue had finished them.
          description: Raise the topic's retention, or add workers.

      - alert: FloodmarkLimitReached
        expr: increase(floodmark_refusals_total{limit!="idle_time"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A broker keeps refusing clients because of a limit.
          description: Fix the client, or raise the limit.

      - alert: FloodmarkFailedLogins
        expr: increase(floodmark_failed_logins_total[5m]) > 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Logins keep failing.
          description: The log names the addresses.

      - alert: FloodmarkCertificateExpiring
        expr: floodmark_certificate_expiry_timestamp_seconds - time() < 14 * 24 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A listener's certificate, or one that vouches for it, expires within two weeks.
          description: Replace its file. The broker reads it again without a restart.

      - alert: FloodmarkSigningKeysStale
        expr: floodmark_jwks_failures > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A broker cannot get the OAuth provider's keys, and would miss a new or withdrawn one.
          description: Its log says why. Tokens that the old keys signed still work.

      - alert: FloodmarkFilesRunningOut
        expr: process_open_fds / process_max_fds > 0.8 and on (job, instance) floodmark_build_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A broker has used 80% of its file descriptors.
          description: Raise its limit on open files.
