---
fixes:
  - |
    A request for eight GPUs no longer loads the whole fleet where ``device_spec`` has no NUMA
    traits, and a fleet with a sharing provider is no longer read for each request.
  - |
    The queue acts at once on a submit, and within seconds on freed GPUs. Its rounds do not slow down
    as jobs end, and no longer list all hypervisors.
  - |
    In a cloud with more than 1,000 hosts, an unmapped compute node no longer makes the tool
    take the hosts after the first 1,000 for down.
  - |
    On a host that runs the compute part, a shelve no longer fails halfway with ``ReshapeFailed``
    when another server leaves the host at the same moment.
