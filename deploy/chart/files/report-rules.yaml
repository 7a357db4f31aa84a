# What `gpuslice report` would otherwise work out from every sample.
# The step of 6h picks the six hours that last ended at 0, 6, 12 or 18 UTC, whenever the rule runs.
# A range is 1 ms short of six hours, since Prometheus 2 includes both of its ends.
# The series with the value -1 shows that it has run. Without that, the report reads the samples.
groups:
  - name: gpuslice-report
    interval: 1h
    rules:
      - record: gpuslice:report_gpus:6h
        expr: last_over_time((count_over_time(gpuslice_gpu_info[21599999ms]))[21599999ms:6h]) or vector(-1)
      - record: gpuslice:report_capacity:6h
        expr: last_over_time((max by (node, gpu) (gpuslice_gpu_memory_capacity_bytes))[21599999ms:6h]) or vector(-1)
      - record: gpuslice:report_counts:6h
        expr: last_over_time((count_over_time(gpuslice_container_memory_share_bytes[21599999ms]))[21599999ms:6h]) or vector(-1)
      - record: gpuslice:report_memory:6h
        expr: last_over_time((last_over_time(gpuslice_container_memory_share_bytes[21599999ms]))[21599999ms:6h]) or vector(-1)
      - record: gpuslice:report_cores:6h
        expr: last_over_time((last_over_time(gpuslice_container_cores_share_ratio[21599999ms]) > 0)[21599999ms:6h]) or vector(-1)
      - record: gpuslice:report_memory_changes:6h
        expr: last_over_time((changes(gpuslice_container_memory_share_bytes[21599999ms]) > 0)[21599999ms:6h]) or vector(-1)
      - record: gpuslice:report_cores_changes:6h
        expr: last_over_time((changes(gpuslice_container_cores_share_ratio[21599999ms]) > 0)[21599999ms:6h]) or vector(-1)
      - record: gpuslice:report_readings:6h
        expr: last_over_time((count_over_time(gpuslice_container_utilization_ratio[21599999ms]))[21599999ms:6h]) or vector(-1)
      - record: gpuslice:report_loads:6h
        expr: last_over_time((sum_over_time(gpuslice_container_utilization_ratio[21599999ms]) > 0)[21599999ms:6h]) or vector(-1)
      - record: gpuslice:report_spare:6h
        expr: last_over_time((max_over_time(gpuslice_container_memory_limit_bytes[21599999ms]) and min_over_time(gpuslice_container_memory_share_bytes[21599999ms]) == 0)[21599999ms:6h]) or vector(-1)
      - record: gpuslice:report_busy:6h
        expr: last_over_time((avg_over_time(ceil(last_over_time(gpuslice_container_utilization_ratio[30s]))[21599999ms:30s]) < 1)[21599999ms:6h]) or vector(-1)
      - record: gpuslice:report_teams:6h
        expr: last_over_time((count_over_time(gpuslice_team_weight[21599999ms]))[21599999ms:6h]) or vector(-1)
      - record: gpuslice:report_held:6h
        expr: last_over_time((sum_over_time(gpuslice_namespace_allocated_ratio[21599999ms]))[21599999ms:6h]) or vector(-1)
      - record: gpuslice:report_borrowed:6h
        expr: last_over_time((sum_over_time(gpuslice_namespace_borrowed_ratio[21599999ms]) > 0)[21599999ms:6h]) or vector(-1)
