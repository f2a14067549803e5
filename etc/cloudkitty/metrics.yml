# CloudKitty's Prometheus collector rates GPU time with this. It needs the queue.
# A rate of GPU-seconds is GPU-hours for the default [collect] period of 3600. For another period,
# set factor to the period's length in hours.
metrics:
  nvlink_sched_server_gpu_seconds_total:
    alt_name: gpu
    unit: GPU-hour
    factor: 1
    groupby: [project_id, user_id, server_id]
    metadata: [model]
    extra_args:
      aggregation_method: sum
      range_function: rate
